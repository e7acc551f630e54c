"""Convolution, BatchNorm and activation: the unit that the detectors and most blocks are made of."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from steelblocks.layout import is_channels_last
from steelblocks.nn.norms import is_plain, make_norm, normalise
from steelblocks.ops import norm_act
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.conv import add_epilogue, conv2d
from steelblocks.ops.reformat import in_format_of, to_channels_last
from steelblocks.tracing import is_exporting


def is_ordinary(conv: Any) -> bool:
    """True for an `nn.Conv2d` with zero padding and a window in pairs, that no host has replaced, wrapped or hooked."""
    if not is_plain(conv, nn.Conv2d) or conv.padding_mode != "zeros":
        return False
    stride, padding, dilation = conv.stride, conv.padding, conv.dilation
    return (
        type(stride) is type(padding) is type(dilation) is tuple and len(stride) == len(padding) == len(dilation) == 2
    )


def has_window(conv: Any, size: int = 1, dilation: int = 1, depthwise: bool = False, stride: int = 1) -> bool:
    """True for an ordinary convolution of this kind, with the padding that keeps the map's size at stride 1."""
    if not is_ordinary(conv) or conv.groups != (conv.out_channels if depthwise else 1):
        return False
    padding = dilation * (size // 2)
    window = conv.kernel_size, conv.stride, conv.padding, conv.dilation
    return window == ((size, size), (stride, stride), (padding, padding), (dilation, dilation))


def convolve(conv: Any, x: Tensor, activation: str = "none", skip: Tensor | None = None) -> Tensor:
    """activation(conv(x)) + skip for an `nn.Conv2d`, on our kernels unless a host has changed the module."""
    if is_ordinary(conv):
        return conv2d(
            x, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups, activation, skip
        )
    return add_epilogue(conv(x), activation, skip)


def with_skip(unit: Any, x: Tensor, skip: Tensor) -> Tensor:
    """unit(x) + skip. A unit of ours adds it in its last kernel; a host's module, or hook, meets the branch alone."""
    kind = type(unit)
    return unit(x, skip) if "takes_skip" in kind.__dict__ and is_plain(unit, kind) else unit(x) + skip


def via_channels_last(run: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, skip: Tensor | None) -> Tensor:
    """run(x, skip), converting a contiguous map once, where each CPU kernel would otherwise convert it and back."""
    if is_exporting() or x.dim() != 4 or is_channels_last(x) or norm_act.operation.backend(x) != "cpu":
        return run(x, skip)
    inner = to_channels_last(x)
    return in_format_of(run(inner, inner if skip is x else skip), x)


class ConvBnAct(nn.Module):
    """activation(BatchNorm(convolution(x))) + skip, padded so that stride 1 keeps the size.

    Args:
        activation: "silu", "relu", "relu6", "hardswish", "gelu", "sigmoid" or "none".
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
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
        padding = dilation * (kernel_size - 1) // 2
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False)
        self.bn = make_norm(out_channels)
        self.activation = activation

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        return via_channels_last(self._run, x, skip)

    def _run(self, x: Tensor, skip: Tensor | None) -> Tensor:
        return normalise([convolve(self.conv, x)], [self.bn], self.activation, skip)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
