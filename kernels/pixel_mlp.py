"""reduce(GELU(BatchNorm(expand(x)))) on each pixel, on tensor cores. The hidden map is recomputed, never read.

Forward is one launch: a program keeps a tile of the result and sweeps the hidden channels. The batch's statistics and
backward go the other way round: a program keeps a block of hidden channels and sweeps its share of the pixels, so that
its sums stay in registers. Backward does so twice, for the norm's sums and the second weight, then for the first
weight and the hidden gradient, from which one matrix product gives the input's. The parts are read where they lie.

`SIZES` is the channels of a part, of x and of the hidden map, and the parts' pitch. `BLOCKS` is the pixels, the hidden
channels, the channels of a step of a product, and the channels of a tile of the result or of a weight's gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.pixel_mlp import Layers, parts_and_layers

from .activation import GELU, activate, sigmoid, slope
from .dot import conv_precision, dot
from .launch import block_size, cdiv, processors
from .pixels import sized_jit, zeros_over
from .statistics import add_tile, empty_moments, merge_moments, store_moments, sum_parts
from .tiles import load_row


@triton.jit
def _read(parts, PART: tl.constexpr, PITCH: tl.constexpr, pixel, channel, count):
    """A tile of maps that lie side by side, in their own dtype."""
    columns = parts[0] + channel
    for index in tl.static_range(1, len(parts)):
        columns = tl.where(channel < index * PART, columns, parts[index] + (channel - index * PART))
    inside = (pixel < count)[:, None] & (channel < len(parts) * PART)[None, :]
    return tl.load(columns[None, :] + pixel[:, None] * PITCH, inside, 0.0)


@triton.jit
def _write(target, WIDTH: tl.constexpr, row, column, rows, values):
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(target + row[:, None] * WIDTH + column[None, :], values, inside)


@triton.jit
def _weights(weight, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """A tile of a ROWS×COLUMNS matrix, which is stored column after column if it is `TRANSPOSED`."""
    offset = row[:, None] + column[None, :] * ROWS if TRANSPOSED else row[:, None] * COLUMNS + column[None, :]
    return tl.load(weight + offset, (row < ROWS)[:, None] & (column < COLUMNS)[None, :], 0.0)


@triton.jit
def _project(
    parts,
    PITCH: tl.constexpr,
    weight,
    TRANSPOSED: tl.constexpr,
    pixel,
    unit,
    count,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Some pixels of a map as wide as x, times the columns of a weight for some hidden units."""
    total = zeros_over(pixel, unit)
    for step in range((SIZES[1] + BLOCKS[2] - 1) // BLOCKS[2]):
        channel = step * BLOCKS[2] + tl.arange(0, BLOCKS[2])
        values = _read(parts, SIZES[1] // len(parts), PITCH, pixel, channel, count)
        weights = _weights(weight, channel, unit, SIZES[1], SIZES[2], TRANSPOSED)
        total = dot(values, weights, total, weight.dtype.element_ty, PRECISION)
    return total


@triton.jit
def _norm_terms(norm, index, SIZE: tl.constexpr):
    """The mean, 1/σ, scale and bias from a norm's weight, bias, mean, variance and eps. Zero scales past its end."""
    inverse = tl.where(index < SIZE, tl.rsqrt(load_row(norm[3], index, SIZE) + norm[4]), 0.0)
    return (
        load_row(norm[2], index, SIZE),
        inverse,
        inverse * load_row(norm[0], index, SIZE),
        load_row(norm[1], index, SIZE),
    )


@triton.jit
def _normalised(values, norm, index, SIZE: tl.constexpr):
    mean, _, scale, bias = _norm_terms(norm, index, SIZE)
    return (values - mean[None, :]) * scale[None, :] + bias[None, :]


@triton.jit
def _pixels(tile, BLOCKS: tl.constexpr):
    return tile.to(tl.int64) * BLOCKS[0] + tl.arange(0, BLOCKS[0])


@sized_jit
def _mlp_moments(parts, expand, moments, count, SIZES: tl.constexpr, BLOCKS: tl.constexpr, PRECISION: tl.constexpr):
    unit = tl.program_id(0) * BLOCKS[1] + tl.arange(0, BLOCKS[1])
    seen, mean, squares = tl.zeros((), tl.float32), tl.zeros(unit.shape, tl.float32), tl.zeros(unit.shape, tl.float32)
    tile = tl.program_id(1)
    while tile < (count + BLOCKS[0] - 1) // BLOCKS[0]:
        pixel = _pixels(tile, BLOCKS)
        hidden = _project(parts, SIZES[3], expand, True, pixel, unit, count, SIZES, BLOCKS, PRECISION)
        seen, mean, squares = add_tile(seen, mean, squares, hidden, pixel < count)
        tile += tl.num_programs(1)
    store_moments(moments, tl.program_id(1), unit, SIZES[2], seen, mean, squares)


@sized_jit
def _mlp_forward(
    parts,
    expand,
    reduce,
    norm,
    statistics,
    other,
    OTHER_PITCH: tl.constexpr,
    out_norm,
    result,
    grad_logits,
    count,
    GATED: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`other` is the skip. With `grad_logits` it is the gate's gradient, and `result` gets x's direct share of that."""
    pixel = _pixels(tl.program_id(0), BLOCKS)
    channel = tl.program_id(1) * BLOCKS[3] + tl.arange(0, BLOCKS[3])
    z = zeros_over(pixel, channel)
    for step in range((SIZES[2] + BLOCKS[1] - 1) // BLOCKS[1]):
        unit = step * BLOCKS[1] + tl.arange(0, BLOCKS[1])
        hidden = _project(parts, SIZES[3], expand, True, pixel, unit, count, SIZES, BLOCKS, PRECISION)
        active = activate(_normalised(hidden, norm, unit, SIZES[2]), GELU)
        z = dot(
            active, _weights(reduce, unit, channel, SIZES[2], SIZES[1], True), z, reduce.dtype.element_ty, PRECISION
        )
    if GATED:
        x, gate = _read(parts, SIZES[0], SIZES[3], pixel, channel, count).to(tl.float32), sigmoid(z)
        if grad_logits is None:
            z = x + x * gate
        else:
            above = _read((other,), SIZES[1], OTHER_PITCH, pixel, channel, count).to(tl.float32)
            _write(grad_logits, SIZES[1], pixel, channel, count, above * x * gate * (1.0 - gate))
            z = above + above * gate
    elif other is not None:
        skip = _read((other,), SIZES[1], OTHER_PITCH, pixel, channel, count).to(tl.float32)
        z = skip + _normalised(z, out_norm, channel, SIZES[1])
    _write(result, SIZES[1], pixel, channel, count, z)
    if statistics is not None:  # noqa: SIM102 (the first test is made when compiling)
        if tl.program_id(0) + tl.program_id(1) == 0:
            for first in range(0, SIZES[2], 256):
                index = first + tl.arange(0, 256)
                tl.store(statistics + index, load_row(norm[2], index, SIZES[2]), index < SIZES[2])
                tl.store(statistics + SIZES[2] + index, load_row(norm[3], index, SIZES[2]), index < SIZES[2])


@sized_jit
def _mlp_backward(
    parts,
    expand,
    reduce,
    norm,
    grad,
    GRAD_PITCH: tl.constexpr,
    partials,
    sums,
    per_pixel,
    grad_hidden,
    count,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Without `sums`, a part of `partials` is (2 + C)×hidden: the gradients of the norm's parameters and of `reduce`.

    With the sum of those, a part is the gradient of `expand`. `per_pixel` is 1/count for batch statistics, or else 0.
    """
    DTYPE: tl.constexpr = expand.dtype.element_ty
    unit = tl.program_id(0) * BLOCKS[1] + tl.arange(0, BLOCKS[1])
    channel = tl.program_id(2) * BLOCKS[3] + tl.arange(0, BLOCKS[3])
    mean, inverse, scale, bias = _norm_terms(norm, unit, SIZES[2])
    if sums is None:
        tilt, level = tl.zeros_like(mean), tl.zeros_like(mean)
    else:
        tilt = load_row(sums, unit, SIZES[2]) * inverse * per_pixel
        level = load_row(sums + SIZES[2], unit, SIZES[2]) * per_pixel
    outer = zeros_over(channel, unit)
    tile = tl.program_id(1)
    while tile < (count + BLOCKS[0] - 1) // BLOCKS[0]:
        pixel = _pixels(tile, BLOCKS)
        centred = _project(parts, SIZES[3], expand, True, pixel, unit, count, SIZES, BLOCKS, PRECISION) - mean[None, :]
        # Past the last pixel the products are of zeros, whose distance from the mean could overflow half precision.
        centred = tl.where((pixel < count)[:, None], centred, 0.0)
        inner = centred * scale[None, :] + bias[None, :]
        passed = _project((grad,), GRAD_PITCH, reduce, False, pixel, unit, count, SIZES, BLOCKS, PRECISION)
        passed *= slope(inner, GELU)
        if sums is None:
            tilt += tl.sum(passed * centred, 0)
            level += tl.sum(passed, 0)
            above = _read((grad,), SIZES[1], GRAD_PITCH, pixel, channel, count)
            outer = dot(tl.trans(above), activate(inner, GELU), outer, DTYPE, PRECISION)
        else:
            passed = (passed - level[None, :] - centred * tilt[None, :]) * scale[None, :]
            x = _read(parts, SIZES[0], SIZES[3], pixel, channel, count)
            outer = dot(tl.trans(x), passed, outer, DTYPE, PRECISION)
            if grad_hidden is not None:
                _write(grad_hidden, SIZES[2], pixel, unit, tl.where(tl.program_id(2) == 0, count, 0), passed)
        tile += tl.num_programs(1)
    part = tl.program_id(1).to(tl.int64)
    if sums is None:
        partials += part * (SIZES[1] + 2) * SIZES[2]
        mine = (unit < SIZES[2]) & (tl.program_id(2) == 0)
        tl.store(partials + unit, tilt * inverse, mine)
        tl.store(partials + SIZES[2] + unit, level, mine)
        _write(partials + 2 * SIZES[2], SIZES[2], channel, unit, SIZES[1], outer)
    else:
        _write(partials + part * SIZES[1] * SIZES[2], SIZES[1], unit, channel, SIZES[2], tl.trans(outer))


class _Launches:
    """What all the launches of one call share."""

    def __init__(self, parts: Sequence[Tensor], layers: Layers) -> None:
        first = parts[0]
        if len(parts) == 1:
            first, pitch = pitched(first)
            self.parts: tuple[Tensor, ...] = (first,)
        else:
            self.parts, pitch = tuple(p.contiguous(memory_format=torch.channels_last) for p in parts), first.shape[1]
        self.expand, self.reduce = (w.to(first.dtype).contiguous() for w in (layers.expand, layers.reduce))
        self.hidden, self.channels = layers.expand.shape[:2]
        self.count = first.numel() // first.shape[1]
        is_fp32 = first.element_size() == 4
        tile = block_size(self.channels, 16, 128 if is_fp32 else 256)
        self.narrow = tile <= 64
        self.options = {"num_warps": 4 if self.narrow else 8, "num_stages": 2}
        units = block_size(self.hidden, 16, 32 if is_fp32 or self.narrow else 64)
        self.blocks = 64, units, block_size(self.channels, 16, 32 if is_fp32 else 64), tile
        self.settings = (first.shape[1], self.channels, self.hidden, pitch), self.blocks, conv_precision()
        self.tiles, self.columns = cdiv(self.count, self.blocks[0]), cdiv(self.channels, tile)

    def sweep_grid(self, columns: int) -> tuple[int, int, int]:
        """Blocks of hidden channels come first, so that programs which read the same pixels run together."""
        blocks = cdiv(self.hidden, self.blocks[1])
        programs = processors(self.expand.device) * (4 if self.narrow else 1)
        return blocks, min(self.tiles, max(2, programs // (blocks * columns))), columns

    def forward(self, *arguments: Any, gated: bool) -> None:
        arguments = self.parts, self.expand, self.reduce, *arguments, self.count, gated, *self.settings
        _mlp_forward[(self.tiles, self.columns)](*arguments, **self.options)

    def backward(self, shape: tuple[int, ...], inputs: Sequence[Any], *arguments: Any) -> Tensor:
        grid = self.sweep_grid(self.columns)
        partials = self.expand.new_empty((grid[1], *shape), dtype=torch.float32)
        arguments = self.parts, self.expand, self.reduce, *inputs, partials, *arguments, self.count, *self.settings
        _mlp_backward[grid](*arguments, **self.options)
        return sum_parts(partials)


def _norm(*tensors: Any, eps: float) -> tuple[Any, ...]:
    return *(tensor.contiguous() for tensor in tensors), float(eps)


def forward(*tensors: Any, eps: float, out_eps: float, gated: bool) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    first, run = parts[0], _Launches(parts, layers)
    if layers.mean is None:
        grid = run.sweep_grid(1)
        moments = empty_moments(first, grid[1], run.hidden)
        _mlp_moments[grid](run.parts, run.expand, moments, run.count, *run.settings, num_stages=2)
        statistics = merge_moments(moments)
        norm, unwritten = _norm(layers.weight, layers.bias, *statistics.unbind(), eps=eps), None
    else:
        statistics = first.new_empty((2, run.hidden), dtype=torch.float32)
        norm, unwritten = _norm(*layers[1:5], eps=eps), statistics
    ending = (None, 0, None) if layers.skip is None else (*pitched(layers.skip), _norm(*layers[-4:], eps=out_eps))
    result = empty_pixels(first, first.shape[0], run.channels, *first.shape[2:])
    run.forward(norm, unwritten, *ending, result, None, gated=gated)
    return [result, statistics]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    *tensors: Any,
    eps: float,
    out_eps: float,
    gated: bool,
) -> list[Tensor | None]:
    parts, layers = parts_and_layers(tensors)
    parts_needed, needed = parts_and_layers(needs)
    run, norm = _Launches(parts, layers), _norm(layers.weight, layers.bias, *extras[0].unbind(), eps=eps)
    grad_input, above = empty_pixels(parts[0], *grad.shape), pitched(grad)
    if gated:
        grad_logits = torch.empty_like(grad_input)
        run.forward(norm, None, *above, None, grad_input, grad_logits, gated=True)
        above = grad_logits, run.channels
    sums = run.backward((run.channels + 2, run.hidden), (norm, *above), None, 0.0, None)
    grad_expand = None
    if any(parts_needed) or needed.expand:
        grad_hidden = grad_input.new_empty((run.count, run.hidden)) if any(parts_needed) else None
        per_pixel = 1 / run.count if layers.mean is None else 0.0
        grad_expand = run.backward(layers.expand.shape, (norm, *above), sums, per_pixel, grad_hidden)
        if grad_hidden is not None:
            rows = grad_input.permute(0, 2, 3, 1).view(run.count, run.channels)
            rows.addmm_(grad_hidden, run.expand.view(run.hidden, run.channels), beta=int(gated))
    grad_reduce = sums[2:].view(layers.reduce.shape)
    return [*grad_input.chunk(len(parts), 1), grad_expand, sums[0], sums[1], None, None, grad_reduce, *[None] * 5]
