"""The operations that only a deployed detector calls, each as a module, where no other layer hides a fault."""

import torch
from torch import Tensor, nn

from steelblocks.models.head import decode
from steelblocks.nn.conv import convolve
from steelblocks.ops import head_attention, joined_conv
from steelblocks.ops.decode import BINS
from steelblocks.ops.pool_pyramid import pool_pyramid


class Convolution(nn.Module):
    """x + SiLU(3×3 convolution of x + bias)."""

    def __init__(self, channels: int, groups: int = 1, size: int = 3) -> None:
        super().__init__()
        conv = nn.Conv2d(channels, channels, size, padding=size // 2, groups=groups)
        self.conv = conv.to(memory_format=torch.channels_last)
        with torch.no_grad():
            self.conv.weight.mul_(2)
            self.conv.get_parameter("bias").normal_()

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.conv, x, "silu", x)


class JoinedConvolution(Convolution):
    """A 1×1 convolution of a map's two halves, in the other order."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, size=1)

    def forward(self, x: Tensor) -> Tensor:
        halves, conv = x.chunk(2, 1)[::-1], self.conv
        return joined_conv.operation(*halves, conv.weight, conv.bias, scales=(1, 1), activation="silu")[0]


class PoolPyramid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return pool_pyramid(x)


class HeadAttention(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return head_attention.operation(x)[0]


class Decode(nn.Module):
    """Takes box logits and then class logits, and thins them out for the coarser levels."""

    def forward(self, x: Tensor) -> Tensor:
        levels = [x[:, :, ::step, ::step] for step in (1, 2, 4)]
        return decode([level[:, : 4 * BINS] for level in levels], [level[:, 4 * BINS :] for level in levels])
