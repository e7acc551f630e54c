"""reduce(GELU(BatchNorm(expand(x)))) on each pixel, on tensor cores. The hidden map is recomputed, never read.

Forward is one launch: a program keeps a tile of the result and sweeps the hidden channels. The batch's statistics and
backward go the other way round: a program keeps a block of hidden channels, as the rows of its tiles, and sweeps its
share of the pixels, so that its sums stay in registers. Backward does so twice, for the norm's sums and the second
weight, then for the first weight and the input. The parts are read where they lie.

`SIZES` is the channels of a part, of x and of the hidden map, and the parts' pitch. `BLOCKS` is the pixels, the hidden
channels, the channels of a step of a product, and the channels of a tile of the result or of a weight's gradient. The
operands of a product's first step, which as a rule is its only one, are read outside the loop that reuses them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.ops.pixel_mlp import Layers, parts_and_layers

from . import dense
from .activation import sigmoid
from .dot import conv_precision, dot
from .launch import cdiv, processors
from .pixel_mlp_tiles import Tiles, forward_tiles, sweep_tiles
from .pixels import empty_pixels, pitched, sized_jit, zeros_over
from .rows import Norm, as_norm, gelu, gelu_slope, norm_terms, read_rows, read_vector, write_rows
from .statistics import empty_moments, merge_moments, store_moments, sum_parts


@triton.jit
def _weights(weight, unit, channel, SIZES: tl.constexpr, REDUCE: tl.constexpr):
    """A tile of hidden channels × channels, of either weight."""
    offset = unit[:, None] + channel[None, :] * SIZES[2] if REDUCE else unit[:, None] * SIZES[1] + channel[None, :]
    return tl.load(weight + offset, (unit < SIZES[2])[:, None] & (channel < SIZES[1])[None, :], 0.0)


@triton.jit
def _hidden_rows(
    first_weights,
    weight,
    REDUCE: tl.constexpr,
    parts,
    PITCH: tl.constexpr,
    unit,
    pixel,
    count,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A weight times a map as wide as x, as hidden channels × pixels; and the map's tile for the first step."""
    DTYPE: tl.constexpr = weight.dtype.element_ty
    first = read_rows(parts, SIZES[1] // len(parts), PITCH, pixel, tl.arange(0, BLOCKS[2]), count).to(DTYPE)
    total = dot(first_weights, tl.trans(first), None, DTYPE, PRECISION)
    if SIZES[1] > BLOCKS[2]:
        for index in range(1, (SIZES[1] + BLOCKS[2] - 1) // BLOCKS[2]):
            channel = index * BLOCKS[2] + tl.arange(0, BLOCKS[2])
            values = read_rows(parts, SIZES[1] // len(parts), PITCH, pixel, channel, count)
            total = dot(_weights(weight, unit, channel, SIZES, REDUCE), tl.trans(values), total, DTYPE, PRECISION)
    return total, first


@sized_jit
def _mlp_moments(parts, expand, moments, count, SIZES: tl.constexpr, BLOCKS: tl.constexpr, PRECISION: tl.constexpr):
    """Sums distances from the mean of the program's first tile."""
    unit = tl.program_id(0) * BLOCKS[1] + tl.arange(0, BLOCKS[1])
    held = _weights(expand, unit, tl.arange(0, BLOCKS[2]), SIZES, False)
    pixel = tl.program_id(1) * BLOCKS[0] + tl.arange(0, BLOCKS[0])
    hidden = _hidden_rows(held, expand, False, parts, SIZES[3], unit, pixel, count, SIZES, BLOCKS, PRECISION)[0]
    seen = tl.minimum(count - tl.program_id(1) * BLOCKS[0], BLOCKS[0])
    origin = tl.sum(hidden, 1) / seen
    distance = tl.where((pixel < count)[None, :], hidden - origin[:, None], 0.0)
    first, second = tl.sum(distance, 1), tl.sum(distance * distance, 1)
    for tile in range(tl.program_id(1) + tl.num_programs(1), (count + BLOCKS[0] - 1) // BLOCKS[0], tl.num_programs(1)):
        pixel = tile * BLOCKS[0] + tl.arange(0, BLOCKS[0])
        hidden = _hidden_rows(held, expand, False, parts, SIZES[3], unit, pixel, count, SIZES, BLOCKS, PRECISION)[0]
        distance = tl.where((pixel < count)[None, :], hidden - origin[:, None], 0.0)
        first += tl.sum(distance, 1)
        second += tl.sum(distance * distance, 1)
        seen += tl.minimum(count - tile * BLOCKS[0], BLOCKS[0])
    drift = first / seen
    store_moments(moments, tl.program_id(1), unit, SIZES[2], seen, origin + drift, second - drift * first)


@triton.jit
def _fold_norms(norms, terms, statistics, SIZES: tl.constexpr, BLOCK: tl.constexpr):
    """Each norm as a row of scales and a row of shifts. Also copies the first one's statistics, if asked."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for number in tl.static_range(len(norms)):
        mean, _, scale, bias = norm_terms(norms[number], index, SIZES[number])
        tl.store(terms[number] + index, scale, index < SIZES[number])
        tl.store(terms[number] + SIZES[number] + index, bias - mean * scale, index < SIZES[number])
    if statistics is not None:
        tl.store(statistics + index, read_vector(norms[0][2], index, SIZES[0]), index < SIZES[0])
        tl.store(statistics + SIZES[0] + index, read_vector(norms[0][3], index, SIZES[0]), index < SIZES[0])


@triton.jit
def _scaled(values, terms, index, SIZE: tl.constexpr):
    return values * read_vector(terms, index, SIZE)[None, :] + read_vector(terms + SIZE, index, SIZE)[None, :]


@sized_jit
def _mlp_forward(
    parts,
    expand,
    reduce,
    terms,
    other,
    OTHER_PITCH: tl.constexpr,
    out_terms,
    result,
    grad_logits,
    count,
    GATED: tl.constexpr,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`other` is the skip. With `grad_logits` it is the gate's gradient, and `result` gets x's direct share of that."""
    DTYPE: tl.constexpr = expand.dtype.element_ty
    pixel = tl.program_id(0) * BLOCKS[0] + tl.arange(0, BLOCKS[0])
    channel = tl.program_id(1) * BLOCKS[3] + tl.arange(0, BLOCKS[3])
    held = read_rows(parts, SIZES[0], SIZES[3], pixel, tl.arange(0, BLOCKS[2]), count)
    z = zeros_over(pixel, channel)
    for step in range((SIZES[2] + BLOCKS[1] - 1) // BLOCKS[1]):
        unit = step * BLOCKS[1] + tl.arange(0, BLOCKS[1])
        weights = _weights(expand, unit, tl.arange(0, BLOCKS[2]), SIZES, False)
        hidden = dot(held, tl.trans(weights), None, DTYPE, PRECISION)
        if SIZES[1] > BLOCKS[2]:
            for index in range(1, (SIZES[1] + BLOCKS[2] - 1) // BLOCKS[2]):
                later = index * BLOCKS[2] + tl.arange(0, BLOCKS[2])
                values = read_rows(parts, SIZES[0], SIZES[3], pixel, later, count)
                hidden = dot(values, tl.trans(_weights(expand, unit, later, SIZES, False)), hidden, DTYPE, PRECISION)
        active = gelu(_scaled(hidden, terms, unit, SIZES[2]), DTYPE)
        z = dot(active, _weights(reduce, unit, channel, SIZES, True), z, DTYPE, PRECISION)
    if GATED:
        x, gate = read_rows(parts, SIZES[0], SIZES[3], pixel, channel, count).to(tl.float32), sigmoid(z)
        if grad_logits is None:
            z = x + x * gate
        else:
            above = read_rows((other,), SIZES[1], OTHER_PITCH, pixel, channel, count).to(tl.float32)
            write_rows(grad_logits, SIZES[1], pixel, channel, count, above * x * gate * (1.0 - gate))
            z = above + above * gate
    elif other is not None:
        skip = read_rows((other,), SIZES[1], OTHER_PITCH, pixel, channel, count).to(tl.float32)
        z = skip + _scaled(z, out_terms, channel, SIZES[1])
    write_rows(result, SIZES[1], pixel, channel, count, z)


@sized_jit
def _mlp_backward(
    parts,
    expand,
    reduce,
    norm,
    grad,
    GRAD_PITCH: tl.constexpr,
    weight_parts,
    norm_parts,
    sums,
    per_pixel,
    grad_hidden,
    direct,
    grad_input,
    count,
    SIZES: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Without `sums`, gives parts of the gradients of `reduce` and of the norm's weight and bias.

    With the sums of the last two, gives parts of the gradient of `expand`, and the hidden map's; or, if one program
    holds the whole weight, the input's plus `direct`. `per_pixel` is 1/count for batch statistics, or else 0.
    """
    DTYPE: tl.constexpr = expand.dtype.element_ty
    IN_ONE_STEP: tl.constexpr = SIZES[1] <= BLOCKS[2] and BLOCKS[2] == BLOCKS[3]
    unit = tl.program_id(0) * BLOCKS[1] + tl.arange(0, BLOCKS[1])
    channel = tl.program_id(2) * BLOCKS[3] + tl.arange(0, BLOCKS[3])
    first_weights = _weights(expand, unit, tl.arange(0, BLOCKS[2]), SIZES, False)
    second_weights = _weights(reduce, unit, tl.arange(0, BLOCKS[2]), SIZES, True)
    mean, inverse, scale, bias = norm_terms(norm, unit, SIZES[2])
    if sums is None:
        tilt, level = tl.zeros_like(mean), tl.zeros_like(mean)
    else:
        tilt = read_vector(sums, unit, SIZES[2]) * inverse * per_pixel * scale
        level = read_vector(sums + SIZES[2], unit, SIZES[2]) * per_pixel * scale
    outer = zeros_over(unit, channel)
    for tile in range(tl.program_id(1), (count + BLOCKS[0] - 1) // BLOCKS[0], tl.num_programs(1)):
        pixel = tile * BLOCKS[0] + tl.arange(0, BLOCKS[0])
        hidden, x = _hidden_rows(
            first_weights, expand, False, parts, SIZES[3], unit, pixel, count, SIZES, BLOCKS, PRECISION
        )
        passed, above = _hidden_rows(
            second_weights, reduce, True, (grad,), GRAD_PITCH, unit, pixel, count, SIZES, BLOCKS, PRECISION
        )
        # Past the last pixel the products are of zeros, whose distance from the mean could overflow half precision.
        centred = tl.where((pixel < count)[None, :], hidden - mean[:, None], 0.0)
        inner = centred * scale[:, None] + bias[:, None]
        passed *= gelu_slope(inner, DTYPE)
        if sums is None:
            tilt += tl.sum(passed * centred, 1)
            level += tl.sum(passed, 1)
            if not IN_ONE_STEP:
                above = read_rows((grad,), SIZES[1], GRAD_PITCH, pixel, channel, count)
            outer = dot(gelu(inner, DTYPE), above, outer, DTYPE, PRECISION)
        else:
            passed = (passed * scale[:, None] - (centred * tilt[:, None] + level[:, None])).to(DTYPE)
            if not IN_ONE_STEP:
                x = read_rows(parts, SIZES[0], SIZES[3], pixel, channel, count)
            outer = dot(passed, x, outer, DTYPE, PRECISION)
            if grad_hidden is not None:
                rows = tl.where(tl.program_id(2) == 0, count, 0)
                write_rows(grad_hidden, SIZES[2], pixel, unit, rows, tl.trans(passed))
            if grad_input is not None:
                total = dot(tl.trans(passed), first_weights, None, DTYPE, PRECISION)
                if direct is not None:
                    total += read_rows((direct,), SIZES[1], SIZES[1], pixel, channel, count).to(tl.float32)
                write_rows(grad_input, SIZES[1], pixel, channel, count, total)
    weight_parts += tl.program_id(1).to(tl.int64) * SIZES[1] * SIZES[2]
    if sums is None:
        norm_parts += tl.program_id(1) * 2 * SIZES[2] + unit
        mine = (unit < SIZES[2]) & (tl.program_id(2) == 0)
        tl.store(norm_parts, tilt * inverse, mine)
        tl.store(norm_parts + SIZES[2], level, mine)
        write_rows(weight_parts, SIZES[2], channel, unit, SIZES[1], tl.trans(outer))
    else:
        write_rows(weight_parts, SIZES[1], unit, channel, SIZES[2], outer)


class _Launches:
    """What all the launches of one call share."""

    def __init__(self, parts: Sequence[Tensor], layers: Layers) -> None:
        first = parts[0]
        if len(parts) == 1:
            first, pitch = pitched(first)
            self.parts: tuple[Tensor, ...] = (first,)
        else:
            self.parts, pitch = tuple(map(_dense_and_aligned, parts)), first.shape[1]
        self.expand, self.reduce = (w.to(first.dtype).contiguous() for w in (layers.expand, layers.reduce))
        self.hidden, self.channels = layers.expand.shape[:2]
        self.count = first.numel() // first.shape[1]
        self.sizes = first.shape[1], self.channels, self.hidden, pitch

    def tiles(self, kind: str) -> Tiles:
        return sweep_tiles(kind, self.expand)

    def sweep_grid(self, tiles: Tiles, columns: int) -> tuple[int, int, int]:
        """Blocks of hidden channels come first, so that programs which read the same pixels run together."""
        blocks, programs = cdiv(self.hidden, tiles.units), processors(self.expand.device) * tiles.resident
        return blocks, min(cdiv(self.count, tiles.pixels), max(2, programs // (blocks * columns))), columns

    def launch(self, kernel: Any, grid: tuple[int, ...], tiles: Tiles, *arguments: Any) -> None:
        settings = self.sizes, tiles[:4], conv_precision()
        kernel[grid](self.parts, self.expand, *arguments, *settings, num_warps=tiles.warps, num_stages=tiles.stages)

    def statistics(self) -> Tensor:
        tiles = self.tiles("moments")
        grid = self.sweep_grid(tiles, 1)
        moments = empty_moments(self.expand, grid[1], self.hidden)
        self.launch(_mlp_moments, grid, tiles, moments, self.count)
        return merge_moments(moments)

    def forward(self, *arguments: Any, gated: bool) -> None:
        tiles = forward_tiles(self.expand, self.count)
        grid = cdiv(self.count, tiles.pixels), cdiv(self.channels, tiles.columns)
        self.launch(_mlp_forward, grid, tiles, self.reduce, *arguments, self.count, gated)

    def backward(self, tiles: Tiles, inputs: Sequence[Any], sums: Tensor | None, *arguments: Any) -> list[Any]:
        grid = self.sweep_grid(tiles, cdiv(self.channels, tiles.columns))
        partials = [self.expand.new_empty((grid[1], self.expand.numel()), dtype=torch.float32), None]
        if sums is None:
            partials[1] = self.expand.new_empty((grid[1], 2, self.hidden), dtype=torch.float32)
        self.launch(_mlp_backward, grid, tiles, self.reduce, *inputs, *partials, sums, *arguments, self.count)
        return partials


def _dense_and_aligned(part: Tensor) -> Tensor:
    part = part.contiguous(memory_format=torch.channels_last)
    return part.clone() if part.data_ptr() % 16 else part


def fold(norms: Sequence[Norm], statistics: Tensor | None = None) -> list[Tensor]:
    """The norms' terms. Working them out in every program of the forward pass would add a third to its instructions."""
    sizes = tuple(len(norm[0]) for norm in norms)
    terms = [norms[0][0].new_empty((2, size), dtype=torch.float32) for size in sizes]
    _fold_norms[(cdiv(max(sizes), 128),)](tuple(norms), tuple(terms), statistics, sizes, 128)
    return terms


def run(
    parts: Sequence[Tensor], layers: Layers, terms: Sequence[Tensor], gated: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """The result in `dtype`, given the terms of the inner norm and of the outer one, if there is a skip."""
    first, launches = parts[0], _Launches(parts, layers)
    ending = (None, 0, None) if layers.skip is None else (*pitched(layers.skip), terms[1])
    result = empty_pixels(first, first.shape[0], launches.channels, *first.shape[2:], dtype=dtype)
    launches.forward(terms[0], *ending, result, None, gated=gated)
    return result


def train(
    parts: Sequence[Tensor], layers: Layers, eps: float, gated: bool, dtype: torch.dtype | None = None
) -> list[Tensor]:
    """The result in `dtype`, the batch's statistics and the norm's terms."""
    statistics = _Launches(parts, layers).statistics()
    terms = fold([as_norm(layers.weight, layers.bias, *statistics.unbind(), eps=eps)])
    return [run(parts, layers, terms, gated, dtype), statistics, *terms]


def forward(*tensors: Any, eps: float, out_eps: float, gated: bool) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    launches = _Launches(parts, layers)
    layers = layers._replace(expand=launches.expand, reduce=launches.reduce)
    if layers.mean is None:
        statistics, unwritten = launches.statistics(), None
        norms = [as_norm(layers.weight, layers.bias, *statistics.unbind(), eps=eps)]
    else:
        statistics = unwritten = parts[0].new_empty((2, launches.hidden), dtype=torch.float32)
        norms = [as_norm(*layers[1:5], eps=eps)]
    if layers.skip is not None:
        norms.append(as_norm(*layers[-4:], eps=out_eps))
    return [run(launches.parts, layers, fold(norms, unwritten), gated), statistics]


def gradients(
    grad: Tensor,
    statistics: Tensor,
    terms: Tensor | None,
    parts: Sequence[Tensor],
    layers: Layers,
    eps: float,
    gated: bool = False,
) -> list[Tensor]:
    """Those of the joined parts, of `expand` as partial sums, of the norm, and of `reduce` as partial sums."""
    launches, norm = _Launches(parts, layers), as_norm(layers.weight, layers.bias, *statistics.unbind(), eps=eps)
    above, direct = pitched(grad), None
    if gated:
        direct, grad_logits = empty_pixels(parts[0], *grad.shape), empty_pixels(parts[0], *grad.shape)
        launches.forward(fold([norm])[0] if terms is None else terms, *above, None, direct, grad_logits, gated=True)
        above = grad_logits, launches.channels
    reduce_parts, norm_parts = launches.backward(launches.tiles("sums"), (norm, *above), None, 0.0, None, None, None)
    sums, tiles = sum_parts(norm_parts), launches.tiles("input")
    inputs = tiles, (norm, *above), sums, 1 / launches.count if layers.mean is None else 0.0
    if tiles.units >= launches.hidden and tiles.step == tiles.columns >= launches.channels:
        grad_input = empty_pixels(parts[0], *grad.shape)
        expand_parts = launches.backward(*inputs, None, direct, grad_input)[0]
    else:
        grad_hidden = empty_pixels(parts[0], len(grad), launches.hidden, *grad.shape[2:])
        expand_parts = launches.backward(*inputs, grad_hidden, None, None)[0]
        grad_input = dense.convolve(grad_hidden, launches.expand, transposed=True, skip=direct)
    return [grad_input, expand_parts, *sums.unbind(), reduce_parts]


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
    grad_input, expand_parts, *norm_grads, reduce_parts = gradients(grad, extras[0], None, parts, layers, eps, gated)
    grad_expand = sum_parts(expand_parts).view(layers.expand.shape)
    grad_reduce = sum_parts(reduce_parts).view(layers.reduce.shape)
    return [*grad_input.chunk(len(parts), 1), grad_expand, *norm_grads, None, None, grad_reduce, *[None] * 5]
