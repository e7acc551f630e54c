"""Convolution, BatchNorm and activation: the unit that the detectors and most blocks are made of."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from steelblocks.nn.block import Block, Device
from steelblocks.nn.children import is_stock, read_conv
from steelblocks.nn.norms import EPS, make_norm, normalise
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.conv import add_epilogue, conv2d
from steelblocks.ops.reformat import via_channels_last
from steelblocks.tracing import fx_leaf


def convolve(conv: Any, x: Tensor, activation: str = "none", skip: Tensor | None = None) -> Tensor:
    """activation(conv(x)) + skip, in one operation where that can stand in for the module."""
    if (found := read_conv(conv)) is not None:
        return conv2d(x, *found, activation, skip)
    return add_epilogue(conv(x), activation, skip)


def with_skip(unit: Any, x: Tensor, skip: Tensor) -> Tensor:
    """unit(x) + skip. Our units add it in their last kernel; a host's module, hook or graph meets the branch alone."""
    kind = type(unit)
    is_ours = "takes_skip" in kind.__dict__ and is_stock(unit, kind)
    return unit(x, skip) if is_ours and not isinstance(x, Proxy) else unit(x) + skip


def checked_activation(name: str, choices: Collection[str] = ACTIVATIONS) -> str:
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"activation must be one of {', '.join(choices)}, got {name!r}")
    return name


class ConvBnAct(Block):
    """activation(BatchNorm(convolution(x))) + skip, padded so that stride 1 keeps the size.

    Args:
        activation: "silu", "relu", "relu6", "hardswish", "gelu", "sigmoid" or "none".
        eps: The BatchNorm's.
    """

    takes_skip = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        activation: str = "silu",
        *,
        eps: float = EPS,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation = checked_activation(activation)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        padding = dilation * (kernel_size - 1) // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False, **factory
        )
        self.bn = make_norm(out_channels, eps, **factory)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if (node := fx_leaf(ConvBnAct, self, x, skip)) is not None:
            return node
        return via_channels_last(self._run, x, skip)

    def _run(self, x: Tensor, skip: Tensor | None) -> Tensor:
        return normalise([convolve(self.conv, x)], [self.bn], self.activation, skip)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def is_stock_unit(unit: Any, activation: str) -> bool:
    """True if `unit` is no more than its convolution, its norm and this activation, so that a block may read those."""
    return is_stock(unit, ConvBnAct) and unit.activation == activation
