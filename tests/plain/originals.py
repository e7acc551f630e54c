"""Stand-ins for D-LKA, LWGANet's block and RepVGG's, written from their formulas, with their state-dict keys."""

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d


def named(**layers):
    return nn.ModuleDict(layers)


def depthwise(channels, size, dilation=1, bias=True):
    return nn.Conv2d(channels, channels, size, 1, "same", dilation, channels, bias)


class Dlka(nn.Module):
    def __init__(self, channels, dilation=3):
        super().__init__()

        def stage(size, dilation):
            window = size, 1, dilation * (size // 2), dilation
            sampler = DeformConv2d(channels, channels, *window, channels, False)
            return named(offset_net=nn.Conv2d(channels, 2 * size * size, *window), deform_conv=sampler)

        self.proj_1, self.proj_2, mix = (nn.Conv2d(channels, channels, 1) for _ in range(3))
        self.spatial_gating_unit = named(conv0=stage(5, 1), conv_spatial=stage(7, dilation), conv1=mix)

    def forward(self, x):
        *stages, mix = self.spatial_gating_unit.values()
        context = features = F.gelu(self.proj_1(x))
        for stage in stages:
            context = stage.deform_conv(context, stage.offset_net(context))
        return x + self.proj_2(features * mix(context))


def along_the_diagonal(conv, x, axis):
    """Filters a map in which each line is shifted one place further than the last, and shifts the lines back."""
    lines, length = x.shape[axis], x.shape[5 - axis]
    sheared = torch.stack([F.pad(line, (index, lines - index)) for index, line in enumerate(x.unbind(axis))], axis)
    return torch.stack([line[..., i : i + length] for i, line in enumerate(conv(sheared).unbind(axis))], axis)


class LwgaNetBlock(nn.Module):
    """Stages 0 and 1 have the selective kernel, 2 the pooled attention, and 3 the full one."""

    def __init__(self, channels, stage, activation=nn.GELU, length=11, ratio=2):
        super().__init__()
        q, self.stage = channels // 4, stage

        def unit(a, b, size):
            return nn.Conv2d(a, b, size, padding="same", bias=False), nn.BatchNorm2d(b), activation()

        def mlp(outer, inner):
            return nn.Sequential(*unit(outer, inner, 1), nn.Conv2d(inner, outer, 1, bias=False))

        self.mlp, self.norm1 = mlp(channels, ratio * channels), nn.BatchNorm2d(channels)
        self.PA, self.LA = named(p_conv=mlp(q, 4 * q)), named(conv=nn.Sequential(*unit(q, q, 3)))
        sizes = {"H": (length, 3), "V": (3, length)}
        strips = {f"{side}_att{index}": depthwise(q, sizes[side], bias=False) for index in (1, 2) for side in sizes}
        self.MRA = named(max_m2=nn.Module(), **strips, norm=nn.BatchNorm2d(q))
        taps = torch.tensor([1.0, 3, 3, 1])
        self.MRA.max_m2.register_buffer("filt", (taps.outer(taps) / 64).repeat(q, 1, 1, 1))
        attention = named(qkv=nn.Linear(q, 3 * q, False), proj=nn.Linear(q, q, False))
        if stage == 2:
            self.GA3 = named(norm=nn.BatchNorm2d(q), attn=attention)
            return
        self.norm = nn.BatchNorm2d(q)
        if stage == 3:
            self.GA4 = attention
            return
        widths = {"proj_1": (q, q), "conv1": (q, q // 2), "conv2": (q, q // 2), "conv": (q // 2, q), "proj_2": (q, q)}
        self.GA12 = named(conv0=depthwise(q, 5), conv_spatial=depthwise(q, 7, 3), activation=activation())
        self.GA12.update({name: nn.Conv2d(*pair, 1) for name, pair in widths.items()})
        self.GA12.conv_squeeze = nn.Conv2d(2, 2, 7, padding=3)

    def strips(self, x):
        own = self.MRA
        padded = F.pad(F.max_pool2d(x, 3, 1, 1), (1, 2, 1, 2), "reflect")
        t = F.conv2d(padded, own.max_m2.filt, stride=3, groups=x.shape[1])
        total = own.H_att1(t) + own.V_att1(t) + along_the_diagonal(own.H_att2, t, 2)
        return x * F.interpolate(own.norm(total + along_the_diagonal(own.V_att2, t, 3)).sigmoid(), x.shape[2:])

    def attend(self, own, x):
        heads = own.qkv(x.flatten(2).mT).unflatten(2, (3, -1, 4)).permute(2, 0, 3, 1, 4)
        return own.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)).mT.reshape(x.shape)

    def select(self, own, x):
        u = own.activation(own.proj_1(x))
        views = own.conv1(own.conv0(u)), own.conv2(own.conv_spatial(own.conv0(u)))
        both = torch.cat(views, 1)
        gates = own.conv_squeeze(torch.stack([both.mean(1), both.amax(1)], 1)).sigmoid().split(1, 1)
        return own.proj_2(u * own.conv(gates[0] * views[0] + gates[1] * views[1]))

    def context(self, x):
        if self.stage == 3:
            return self.norm(x + self.attend(self.GA4, x))
        pooled, places = F.max_pool2d(x, 2, return_indices=True)
        if self.stage == 2:
            return x + F.max_unpool2d(self.GA3.norm(self.attend(self.GA3.attn, pooled)), places, 2)
        return self.norm(x + F.max_unpool2d(self.select(self.GA12, pooled), places, 2))

    def forward(self, x):
        a, b, c, d = x.chunk(4, 1)
        parts = a * (1 + self.PA.p_conv(a).sigmoid()), self.LA.conv(b), self.strips(c), self.context(d)
        return x + self.norm1(self.mlp(torch.cat(parts, 1)))


class RepVggBlock(nn.Module):
    def __init__(self, inputs, outputs, stride=1, groups=1, deployed=False):
        super().__init__()

        def conv(size):
            return nn.Conv2d(inputs, outputs, size, stride, size // 2, 1, groups, deployed)

        self.nonlinearity = nn.ReLU()
        if deployed:
            self.rbr_reparam = conv(3)
            return
        self.rbr_dense, self.rbr_1x1 = nn.Sequential(), nn.Sequential()
        for branch, size in ((self.rbr_dense, 3), (self.rbr_1x1, 1)):
            branch.conv, branch.bn = conv(size), nn.BatchNorm2d(outputs)
        if inputs == outputs and stride == 1:
            self.rbr_identity = nn.BatchNorm2d(outputs)

    def forward(self, x):
        first, *others = [branch(x) for name, branch in self.named_children() if name.startswith("rbr")]
        return self.nonlinearity(sum(others, first))
