"""Efficient channel attention."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.nn.block import Block, Device
from steelblocks.nn.children import is_stock
from steelblocks.ops.eca import eca
from steelblocks.tracing import fx_leaf


class ECA(Block):
    """x ⊙ σ(v), where v is a 1-D convolution along the channels of their spatial means.

    Args:
        kernel_size: Odd. By default it grows with the logarithm of `channels`.
        act_layer, rd_ratio, rd_channels, rd_divisor: What timm tells any attention layer about its hidden layer.
            ECA has none, so they have no effect, as on timm's own.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int | None = None,
        *,
        act_layer: Any = None,
        rd_ratio: float | None = None,
        rd_channels: int | None = None,
        rd_divisor: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be positive, got {channels}")
        given: Any = int((math.log2(channels) + 1) / 2) | 1 if kernel_size is None else kernel_size
        size = int(given) if isinstance(given, Integral) and not isinstance(given, bool) else 0
        if size < 1 or size % 2 == 0:
            raise ValueError(f"kernel_size must be a positive odd integer, got {kernel_size!r}")
        self.conv: nn.Conv1d = nn.Conv1d(1, 1, size, padding=size // 2, bias=False, device=device, dtype=dtype)

    def read_weight(self) -> Tensor | None:
        """That of `conv`, if an operation can stand in for it: it is centred, and has no bias and no hook."""
        conv = self.conv
        if not is_stock(conv, nn.Conv1d) or conv.bias is not None or conv.padding_mode != "zeros":
            return None
        size = conv.kernel_size[0]
        is_centred = size % 2 == 1 and (conv.padding, conv.stride, conv.dilation) == ((size // 2,), (1,), (1,))
        return conv.weight if is_centred else None

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(ECA, self, x)) is not None:
            return node
        if (weight := self.read_weight()) is not None:
            return eca(x, weight)
        logits = self.conv(x.mean((2, 3))[:, None])
        return x * logits[:, 0, :, None, None].sigmoid().to(x.dtype)
