"""reduce(activation(BatchNorm(expand(x)))) on each pixel, on tensor cores. The hidden map is recomputed, never read.

Inference is one launch. Training is three each way: the moments, their merging and the result; then two sweeps and the
sum of their parts. A network too wide for one block of units adds a matrix product for the input's gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.lwga.pixel_mlp import Layers, parts_and_layers
from steelblocks.ops.track import Running

from ..batch_norm import Norm, norm_of, require_channels
from ..dot import conv_precision
from ..launch import block_size, cdiv, processors
from ..shapes import require_shape
from ..statistics import empty_moments, finish_moments, sum_parts_into
from ..tiles import Tile, Tiling, flat_view
from .pixel_mlp_backward import mlp_backward
from .pixel_mlp_forward import mlp_forward, mlp_moments
from .pixel_mlp_tiles import Network


class _Blocks(NamedTuple):
    tile: Tile
    network: Network
    warps: int
    stages: int
    per_processor: int  # programs that a multiprocessor holds at once


@functools.cache
def _blocks(channels: int, hidden: int, activation: str, is_fp32: bool, precision: str, backward: bool) -> _Blocks:
    is_wide = backward and not is_fp32 and channels > 64  # its sums over the pixels then fill the registers
    is_split = is_fp32 and precision != "tf32"  # each operand is then held twice
    step = block_size(channels, 16, 32 if is_fp32 else 128 if is_wide and channels <= 128 else 64)
    units = block_size(hidden, 16, 128 if channels <= 64 and not is_split else 64)
    columns = block_size(channels, 16, 64 if is_fp32 else 256 if is_wide else 128)
    pixels = 32 if is_fp32 or (backward and hidden > units and columns < 256) else 64
    tile = Tile(pixels, columns, channels, cdiv(channels, columns))
    network = Network(
        hidden, units, step, channels <= step, False, ACTIVATION_CODES[activation], tl.constexpr(precision)
    )
    if units == 128 or columns == 256:
        return _Blocks(tile, network, warps=8, stages=2, per_processor=1)
    return _Blocks(tile, network, warps=4, stages=2, per_processor=3 if columns <= 32 else 2)


class _Call:
    """What all the launches of one call share."""

    def __init__(self, parts: Sequence[Tensor], layers: Layers, activation: str, backward: bool) -> None:
        first = self.first = parts[0]
        if len(parts) > 1:
            parts = [x.contiguous(memory_format=torch.channels_last) for x in parts]
        self.parts, self.pixels = tuple(map(flat_view, parts)), first.numel() // first.shape[1]
        self.hidden, self.channels = layers.expand.shape[0], len(parts) * first.shape[1]
        blocks = _blocks(self.channels, self.hidden, activation, first.element_size() == 4, conv_precision(), backward)
        self.sizes, self.options = (
            (blocks.tile, blocks.network),
            {"num_warps": blocks.warps, "num_stages": blocks.stages},
        )
        self.tiling, self.unit_blocks = Tiling(blocks.tile, 1, self.pixels), cdiv(self.hidden, blocks.network.units)
        self.programs = processors(first.device) * blocks.per_processor
        self.expand, self.reduce = layers.expand.contiguous(), layers.reduce.contiguous()
        if not blocks.network.resident:  # they are read again for each tile
            self.expand, self.reduce = self.expand.to(first.dtype), self.reduce.to(first.dtype)

    def empty_map(self) -> Tensor:
        return empty_pixels(self.first, self.first.shape[0], self.channels, *self.first.shape[2:])

    def sweep_grid(self) -> tuple[int, int, int]:
        return self.unit_blocks, self.tiling.parts(self.programs // self.unit_blocks), self.tiling.tile.channel_blocks

    def batch_statistics(self) -> Tensor:
        grid = self.sweep_grid()[:2]
        moments = empty_moments(self.first, grid[1], self.hidden)
        mlp_moments[grid](self.parts, self.expand, moments, self.pixels, *self.sizes, **self.options)
        return finish_moments(moments)

    def result(
        self,
        norm: Norm,
        statistics: Tensor | None = None,
        skip: Tensor | None = None,
        out_norm: Norm | None = None,
        logits: Tensor | None = None,
        gated: bool = False,
    ) -> Tensor:
        result = self.empty_map()
        maps = [None if x is None else flat_view(x) for x in (skip, logits, result)]
        mlp_forward[(self.tiling.parts(2 * self.programs) * self.tiling.tile.channel_blocks,)](
            *(self.parts, self.expand, self.reduce, norm, statistics, maps[0], out_norm, *maps[1:]),
            *(self.pixels, gated, *self.sizes),
            **self.options,
        )
        return result


def saved(*tensors: Tensor | None, gated: bool, **options: Any) -> list[Tensor]:
    """The gate's logits, on batch statistics."""
    parts, layers = parts_and_layers(tensors)
    return [empty_pixels(parts[0], *parts[0].shape)] if gated and layers.mean is None else []


def forward(
    *tensors: Any, eps: float, out_eps: float, gated: bool, activation: str, running: Sequence[Running | None] = (None,)
) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    call, logits, out_norm = _Call(parts, layers, activation, backward=False), None, None
    require_shape("each part of the MLP's input", parts[0].shape, *parts[1:])
    require_shape("the MLP's first weight", (call.hidden, call.channels, 1, 1), layers.expand)
    require_shape("the MLP's second weight", (call.channels, call.hidden, 1, 1), layers.reduce)
    if layers.mean is None:
        statistics, unwritten = call.batch_statistics(), None
        norm = norm_of(layers.weight, layers.bias, statistics[0], statistics[1], eps, running[0])
        logits = call.empty_map() if gated else None
    else:
        statistics = unwritten = call.first.new_empty((2, call.hidden), dtype=torch.float32)
        norm = norm_of(layers.weight, layers.bias, layers.mean, layers.variance, eps)
    require_channels(call.hidden, norm)
    if layers.skip is not None:
        out_norm = norm_of(layers.out_weight, layers.out_bias, layers.out_mean, layers.out_variance, out_eps)
        require_channels(call.channels, out_norm)
    result = call.result(norm, unwritten, layers.skip, out_norm, logits, gated)
    return [result, statistics] if logits is None else [result, statistics, logits]


def backward(
    grad_output: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    *tensors: Any,
    eps: float,
    out_eps: float,
    gated: bool,
    activation: str,
) -> list[Tensor | None]:
    parts, layers = parts_and_layers(tensors)
    parts_needed, needed = parts_and_layers(needs)
    call, norm = (
        _Call(parts, layers, activation, backward=True),
        norm_of(layers.weight, layers.bias, layers.mean, layers.variance, eps),
    )
    statistics, *kept = extras
    logits = flat_view(kept[0] if kept else call.result(norm)) if gated else None
    grid = call.sweep_grid()
    partials = statistics.new_empty((grid[1], 2 + 2 * call.channels, call.hidden))
    inputs = call.parts, call.expand, call.reduce, norm, statistics, flat_view(grad_output), logits, partials

    tile, network = call.sizes
    mlp_backward[grid](*inputs, None, None, call.pixels, False, tile, network._replace(repeats=True), **call.options)
    grad_parts: Sequence[Tensor | None] = [None] * len(parts)
    if any(parts_needed):
        grad_input = call.empty_map()
        grad_parts = grad_input.chunk(len(parts), 1)
        grad_hidden = grad_input.new_empty((call.pixels, call.hidden)) if call.unit_blocks > 1 else None
        mlp_backward[grid](*inputs, flat_view(grad_input), grad_hidden, call.pixels, True, *call.sizes, **call.options)
        if grad_hidden is not None:
            rows = grad_input.permute(0, 2, 3, 1).view(call.pixels, call.channels)
            rows.addmm_(grad_hidden, call.expand.to(rows.dtype).view(call.hidden, call.channels), beta=int(gated))
    elif needed.expand:
        mlp_backward[grid](*inputs, None, None, call.pixels, True, *call.sizes, **call.options)

    wanted = layers.bias, layers.weight, layers.reduce, layers.expand
    flags = needed.bias, needed.weight, needed.reduce, needed.expand
    grads: list[Any] = [x.new_empty(x.shape) if need else None for x, need in zip(wanted, flags, strict=True)]
    if any(flags):
        sum_parts_into(partials, [x.numel() if grad is None else grad for x, grad in zip(wanted, grads, strict=True)])
    grad_bias, grad_weight, grad_reduce, grad_expand = grads
    return [*grad_parts, *Layers(grad_expand, grad_weight, grad_bias, None, None, grad_reduce)]
