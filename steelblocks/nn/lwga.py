"""Lightweight grouped attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.nn.block import Block, Device, start_at
from steelblocks.nn.children import is_stock, read_centred, read_norm
from steelblocks.nn.conv import checked_activation, convolve, with_skip
from steelblocks.nn.norms import EPS, make_norm, normalise, running_of
from steelblocks.nn.pixel_mlp import Mixer, PointGate
from steelblocks.ops.lwga import blend, selective_kernel, strip_gate
from steelblocks.ops.lwga.attention import HEAD_WIDTH, attention
from steelblocks.ops.lwga.fork import fork
from steelblocks.ops.lwga.pool import pool
from steelblocks.ops.lwga.selective_kernel import FAR_DILATION, FAR_SIZE, NEAR_SIZE, SELECT_SIZE
from steelblocks.ops.lwga.unpool import add_unpooled
from steelblocks.ops.operation import autocast
from steelblocks.ops.reformat import in_format_of, to_channels_last
from steelblocks.tracing import fx_leaf, is_exporting

MODES = ("conv", "pooled", "full")
# The selective kernel's convolutions that are not 1×1: their size and dilation, and whether they are depthwise.
_WINDOWS = {"near": (NEAR_SIZE, 1, True), "far": (FAR_SIZE, FAR_DILATION, True), "select": (SELECT_SIZE, 1, False)}


class Local(nn.Module):
    """activation(BatchNorm(3×3 convolution))."""

    activation = "gelu"  # for a pickled block that names none

    def __init__(self, channels: int, activation: str, eps: float = EPS, **factory: Any) -> None:
        super().__init__()
        self.activation = activation
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False, **factory)
        self.norm = make_norm(channels, eps, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return normalise([convolve(self.conv, x)], [self.norm], self.activation)


class StripGate(nn.Module):
    """x times a gate from four depthwise strip filters, 11 long and 3 wide, at a third of the resolution."""

    def __init__(self, channels: int, eps: float = EPS, **factory: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, strip_gate.STRIPS, strip_gate.STRIP_WEIGHTS, **factory))
        self.norm = make_norm(channels, eps, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.weight.shape[2])
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        norm, strips = self.norm, self.weight
        if (tensors := read_norm(norm)) is not None:
            n, _, height, width = x.shape
            running = [running_of(norm, n * strip_gate.coarse_size(height) * strip_gate.coarse_size(width))]
            result = strip_gate.operation.by_kernel(x, strips, *tensors, eps=norm.eps, running=running)
            if result is not None:
                return result
        return strip_gate.gate_with(norm, x, strips)


class SelectiveKernel(nn.Module):
    """Weighs a 5×5 and a wider, dilated view of each pixel against each other, and gates the input with the blend."""

    activation = "gelu"  # for a pickled block that names none

    def __init__(self, channels: int, activation: str, **factory: Any) -> None:
        super().__init__()
        self.activation = activation
        self.project_in = nn.Conv2d(channels, channels, 1, **factory)
        self.near = nn.Conv2d(channels, channels, NEAR_SIZE, padding=NEAR_SIZE // 2, groups=channels, **factory)
        reach = FAR_SIZE // 2 * FAR_DILATION
        self.far = nn.Conv2d(
            channels, channels, FAR_SIZE, padding=reach, dilation=FAR_DILATION, groups=channels, **factory
        )
        self.reduce_near = nn.Conv2d(channels, channels // 2, 1, **factory)
        self.reduce_far = nn.Conv2d(channels, channels // 2, 1, **factory)
        self.select = nn.Conv2d(2, 2, SELECT_SIZE, padding=SELECT_SIZE // 2, **factory)
        self.expand = nn.Conv2d(channels // 2, channels, 1, **factory)
        self.project_out = nn.Conv2d(channels, channels, 1, **factory)

    def read_tensors(self) -> list[Tensor | None] | None:
        """The weight and bias of each convolution, or None unless an operation can stand in for them all."""
        tensors: list[Tensor | None] = []
        for name in selective_kernel.Layers._fields:
            size, dilation, depthwise = _WINDOWS.get(name, (1, 1, False))
            if (conv := read_centred(getattr(self, name), size, dilation, depthwise, bias=True)) is None:
                return None
            tensors += conv.weight, conv.bias
        return tensors

    def forward(self, x: Tensor) -> Tensor:
        features = convolve(self.project_in, x, self.activation)
        near = convolve(self.near, features)
        far = convolve(self.far, near)
        near, far, select = convolve(self.reduce_near, near), convolve(self.reduce_far, far), self.select
        if (found := read_centred(select, SELECT_SIZE, bias=True)) is not None:
            blended = blend.operation(near, far, found.weight, found.bias)[0]
        else:
            blended = blend.blend_with(select, near, far)
        return convolve(self.project_out, features * convolve(self.expand, blended))


class SelfAttention(nn.Module):
    """Attention over all positions with heads 4 wide, between two linear maps; plus the skip, if there is one."""

    takes_skip = True

    def __init__(self, channels: int, **factory: Any) -> None:
        super().__init__()
        self.project_in = nn.Conv2d(channels, 3 * channels, 1, bias=False, **factory)
        self.project_out = nn.Conv2d(channels, channels, 1, bias=False, **factory)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        return convolve(self.project_out, attention(convolve(self.project_in, x)), skip=skip)


class Context(nn.Module):
    """The global branch, in one of the three modes."""

    def __init__(self, channels: int, mode: str, activation: str, eps: float = EPS, **factory: Any) -> None:
        super().__init__()
        self.mode = mode
        self.unit: Any = (
            SelectiveKernel(channels, activation, **factory) if mode == "conv" else SelfAttention(channels, **factory)
        )
        self.norm = make_norm(channels, eps, **factory)

    def _add_selected(self, x: Tensor) -> Tensor:
        unit = self.unit
        is_whole = selective_kernel.is_fused(x) and is_stock(unit, SelectiveKernel)
        tensors = unit.read_tensors() if is_whole else None
        result = (
            None if tensors is None else selective_kernel.operation.by_kernel(x, *tensors, activation=unit.activation)
        )
        return add_unpooled(x, unit(pool(x))) if result is None else result

    def forward(self, x: Tensor) -> Tensor:
        if self.mode == "conv":
            return normalise([self._add_selected(x)], [self.norm])
        if self.mode == "pooled":
            return add_unpooled(x, normalise([self.unit(pool(x))], [self.norm]))
        return normalise([with_skip(self.unit, x, x)], [self.norm])


class LWGA(Block):
    """x + BatchNorm(MLP([point(x₁), local(x₂), strips(x₃), context(x₄)])), on the four quarters of x's channels.

    Args:
        channels: A multiple of 16.
        mode: The context branch. "conv", for large maps, is a selective-kernel unit at half the resolution; "pooled"
            is self-attention at half the resolution; "full", for small maps, is self-attention over every position.
        identity_start: Starts the last BatchNorm's weight at zero, so that a fresh block returns its input.
        activation: "gelu" or "relu".
        eps: Every BatchNorm's.
    """

    def __init__(
        self,
        channels: int,
        mode: str = "pooled",
        identity_start: bool = False,
        *,
        activation: str = "gelu",
        eps: float = EPS,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if channels <= 0 or channels % (4 * HEAD_WIDTH):
            raise ValueError(f"channels must be a positive multiple of {4 * HEAD_WIDTH}, got {channels}")
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
        self.channels, self.mode = channels, mode
        quarter, activation = channels // 4, checked_activation(activation, ("gelu", "relu"))
        options: dict[str, Any] = {"eps": eps, "device": device, "dtype": dtype}
        self.point = PointGate(quarter, 4 * quarter, activation, **options)
        self.local = Local(quarter, activation, **options)
        self.strips = StripGate(quarter, **options)
        self.context = Context(quarter, mode, activation, **options)
        self.mix = Mixer(channels, 2 * channels, activation, **options)
        if identity_start:
            start_at(self.mix.out_norm, weight=0)

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(LWGA, self, x)) is not None:
            return node
        if not is_exporting() and (x.dim() != 4 or x.shape[1] != self.channels or 0 in x.shape[2:]):
            raise ValueError(f"expected an N×{self.channels}×H×W input with H, W ≥ 1, got {tuple(x.shape)}")
        skip, quarter = to_channels_last(x), self.channels // 4
        lowered = autocast(skip)
        skip, *groups = fork(skip, quarter) if lowered.dtype == skip.dtype else (skip, *lowered.split(quarter, 1))
        branches, dtype = (self.point, self.local, self.strips, self.context), lowered.dtype
        parts = [branch(group) for branch, group in zip(branches, groups, strict=True)]
        parts = [part if part.dtype is dtype else part.to(dtype) for part in parts]
        return in_format_of(self.mix(parts, skip), x)

    @property
    def activation(self) -> str:
        return self.mix.activation

    def extra_repr(self) -> str:
        return f"{self.channels}, mode={self.mode!r}"
