"""The operations that only a deployed detector calls, each as a module, where no other layer hides a fault."""

from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.inference.folded import FoldedConv
from steelblocks.models.head import decode
from steelblocks.nn.joined import Joined
from steelblocks.ops import head_attention
from steelblocks.ops.decode import BINS
from steelblocks.ops.pool_pyramid import pool_pyramid


class Convolution(nn.Module):
    """x + SiLU(3×3 convolution of x + bias)."""

    def __init__(self, channels: int, groups: int = 1, size: int = 3) -> None:
        super().__init__()
        conv: Any = nn.Conv2d(channels, channels, size, padding=size // 2, groups=groups)
        self.conv = FoldedConv(conv, 2 * conv.weight.detach(), torch.randn(channels), "silu")

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x, x)


class JoinedConvolution(Convolution):
    """A 1×1 convolution of a map's two halves, in the other order."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, size=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(Joined(x.chunk(2, 1)[::-1], (1, 1)))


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
