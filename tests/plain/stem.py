"""SobelStem, ECA and SDEP as a careful user would write them in eager PyTorch, from the formulas."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import steelblocks

SOBEL_X = [[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]]
SOBEL_Y = [[-1.0, -2.0, -1.0], [0.0, 0.0, 0.0], [1.0, 2.0, 1.0]]
LAPLACIAN = [[0.0, 1.0, 0.0], [1.0, -4.0, 1.0], [0.0, 1.0, 0.0]]


class Unit(nn.Module):
    def __init__(self, conv, bn):
        super().__init__()
        self.conv, self.bn = conv, bn

    def forward(self, x):
        return F.silu(self.bn(self.conv(x)), inplace=not torch.is_grad_enabled())


class Canny(nn.Module):
    def forward(self, image):
        x = image.detach().flatten(0, 1)[:, None]
        taps = x.new_tensor([1, 4, 6, 4, 1]) / 16
        x = F.conv2d(F.pad(x, (2, 2, 2, 2), mode="replicate"), torch.outer(taps, taps)[None, None])
        dx, dy = F.conv2d(F.pad(x, (1, 1, 1, 1), mode="replicate"), x.new_tensor([[SOBEL_X], [SOBEL_Y]])).split(1, 1)
        magnitude = torch.hypot(dx, dy)
        direction = (torch.atan2(dy, dx) / (math.pi / 4)).round().long() % 4
        around = F.unfold(magnitude, 3, padding=1).view(len(x), 9, *x.shape[2:])
        ahead = direction.new_tensor([5, 8, 7, 6])[direction]  # right, down and right, down, down and left
        peak = (magnitude >= around.gather(1, ahead)) & (magnitude >= around.gather(1, 8 - ahead))
        edges, weak = peak & (magnitude > 0.4), peak & (magnitude > 0.2)
        for _ in range(8):
            edges = weak & (F.max_pool2d(edges.to(x.dtype), 3, 1, 1) > 0)
        return edges.to(x.dtype).view(image.shape)


def edge_filter(branch):
    if branch.kind == "canny":
        return nn.Sequential(Canny(), nn.MaxPool2d(1, branch.stride))
    channels, like = branch.in_channels, branch.mix.weight
    kernels = like.new_tensor(([[LAPLACIAN]] if branch.kind == "laplacian" else [[SOBEL_X], [SOBEL_Y]]) * channels)
    conv = nn.Conv2d(channels, len(kernels), 3, branch.stride, 1, groups=channels, bias=False)
    conv.weight = branch.kernels if branch.kind == "learnable" else nn.Parameter(kernels, requires_grad=False)
    return conv.train(branch.training)


class Edges(Unit):
    def __init__(self, branch):
        super().__init__(edge_filter(branch), branch.bn)
        self.mix = branch.mix

    def forward(self, x):
        return self.mix(super().forward(x))


class ECA(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.conv = block.conv

    def forward(self, x):
        n, channels = x.shape[:2]
        return x * self.conv(F.adaptive_avg_pool2d(x, 1).view(n, 1, channels)).sigmoid().view(n, channels, 1, 1)


class SDEP(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.depthwise = Unit(block.depthwise.conv, block.depthwise.bn)

    def forward(self, x):
        return x + self.depthwise(x)


class SobelStem(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.concatenates = block.concatenates
        self.edges = block.edges and Edges(block.edges)
        self.texture = block.texture and Unit(block.texture.conv, block.texture.bn)
        self.fusion = Unit(block.fusion.conv, block.fusion.bn)
        self.eca = ECA(block.eca) if block.eca else nn.Identity()
        self.reduce = Unit(block.reduce.conv, block.reduce.bn) if block.reduce else nn.Identity()

    def forward(self, x):
        if self.edges is None or self.texture is None:
            x = (self.edges or self.texture)(x)
        elif self.concatenates:
            x = torch.cat([self.edges(x), self.texture(x)], 1)
        else:
            x = self.edges(x) + self.texture(x)
        return self.reduce(self.eca(self.fusion(x)))


def from_block(block):
    """A plain twin with a copy of the block's weights under the same names, and in the same modes."""
    kinds = {steelblocks.SobelStem: SobelStem, steelblocks.ECA: ECA, steelblocks.SDEP: SDEP}
    plain = kinds[type(block)](copy.deepcopy(block))
    plain.training = block.training
    return plain
