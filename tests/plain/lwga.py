"""LWGA in eager PyTorch, straight from its formulas: the oracle for the block and its peer in the benchmarks."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class PlainLWGA(nn.Module):
    """Holds copies of a block's layers under the same names, and calls only PyTorch's own modules among them."""

    def __init__(self, block):
        super().__init__()
        self.mode = block.mode
        for name, child in block.named_children():
            self.add_module(name, copy.deepcopy(child))
        self.training = block.training
        like = block.strips.weight
        taps = like.new_tensor([1, 3, 3, 1])
        self.register_buffer("blur", (taps.outer(taps) / 64).repeat(len(like), 1, 1, 1), persistent=False)
        places = torch.zeros(4, 11, 3, 13, 13)
        for a in range(-5, 6):
            for b in range(-1, 2):
                for strip, (row, column) in enumerate([(a, b), (b, a), (a, b - a), (b - a, a)]):
                    places[strip, a + 5, b + 1, row + 6, column + 6] = 1
        self.register_buffer("places", places.view(132, 169).to(like), persistent=False)
        self.folded_strips = None

    def strip_kernel(self):
        return (self.strips.weight.flatten(1) @ self.places).view(-1, 1, 13, 13)

    def fold(self):
        """Folds each BatchNorm that follows a convolution into it, for inference."""
        quarter = len(self.blur)
        self.folded_strips = nn.Conv2d(quarter, quarter, 13, padding=6, groups=quarter, bias=False)
        self.folded_strips.weight = nn.Parameter(self.strip_kernel().detach())
        pairs = [
            (self.point, "expand", self.point, "norm"),
            (self.local, "conv", self.local, "norm"),
            (self, "folded_strips", self.strips, "norm"),
            (self.mix, "expand", self.mix, "norm"),
            (self.mix, "reduce", self.mix, "out_norm"),
        ]
        if self.mode == "pooled":
            pairs.append((self.context.unit, "project_out", self.context, "norm"))
        for conv_owner, conv, norm_owner, norm in pairs:
            setattr(conv_owner, conv, fuse_conv_bn_eval(getattr(conv_owner, conv).eval(), getattr(norm_owner, norm)))
            setattr(norm_owner, norm, nn.Identity())
        return self

    def medium_range(self, x):
        height, width = x.shape[2:]
        t = F.max_pool2d(x, 3, 1, 1)
        if min(height, width) >= 3:
            t = F.pad(t, (1, 2, 1, 2), "reflect")
        else:
            t = F.pad(t, (1, 2, 0, 0), "reflect" if width >= 3 else "replicate")
            t = F.pad(t, (0, 0, 1, 2), "reflect" if height >= 3 else "replicate")
        t = F.conv2d(t, self.blur, stride=3, groups=len(self.blur))
        if self.folded_strips is None:
            t = F.conv2d(t, self.strip_kernel(), padding=6, groups=len(self.blur))
        else:
            t = self.folded_strips(t)
        return x * F.interpolate(self.strips.norm(t).sigmoid(), (height, width))

    def selective_kernel(self, x):
        unit = self.context.unit
        u = F.gelu(unit.project_in(x))
        near = unit.near(u)
        near, far = unit.reduce_near(near), unit.reduce_far(unit.far(near))
        both = torch.cat([near, far], 1)
        gates = unit.select(torch.cat([both.mean(1, keepdim=True), both.max(1, keepdim=True).values], 1)).sigmoid()
        return unit.project_out(u * unit.expand(gates[:, :1] * near + gates[:, 1:] * far))

    def attention(self, x):
        n, channels, height, width = x.shape
        qkv = self.context.unit.project_in(x).permute(0, 2, 3, 1).reshape(n, height * width, 3, channels // 4, 4)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), scale=0.5)
        mixed = mixed.transpose(1, 2).reshape(n, height, width, channels).permute(0, 3, 1, 2)
        return self.context.unit.project_out(mixed)

    def global_range(self, x):
        norm, size = self.context.norm, x.shape[2:]
        if self.mode == "full":
            return norm(x + self.attention(x))
        window = [min(side, 2) for side in size]
        pooled, places = F.max_pool2d(x, window, return_indices=True)
        if self.mode == "conv":
            return norm(x + F.max_unpool2d(self.selective_kernel(pooled), places, window, output_size=size))
        return x + F.max_unpool2d(norm(self.attention(pooled)), places, window, output_size=size)

    def forward(self, x):
        def mlp(layers, x):
            return layers.reduce(F.gelu(layers.norm(layers.expand(x))))

        x1, x2, x3, x4 = (group.contiguous(memory_format=torch.channels_last) for group in x.chunk(4, 1))
        point = x1 + x1 * mlp(self.point, x1).sigmoid()
        local = F.gelu(self.local.norm(self.local.conv(x2)))
        branches = torch.cat([point, local, self.medium_range(x3), self.global_range(x4)], 1)
        return x + self.mix.out_norm(mlp(self.mix, branches))


def from_block(block):
    """The plain block with copies of `block`'s weights, channels-last. In evaluation mode its norms are folded."""
    plain = PlainLWGA(block)
    return (plain if block.training else plain.fold()).to(memory_format=torch.channels_last)
