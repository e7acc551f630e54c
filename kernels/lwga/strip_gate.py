"""The strip gate, in three launches each way. Only the first and the last of each touch the full-resolution map.

Forward: the pool and the blur; the strips, merged into one 13×13 stencil, with partial moments; the gate and the
product. Backward: the gate's gradient with BatchNorm's partial sums; the stencil's transpose beside its taps' partial
gradients; the input's gradient beside the sums that finish the weights'.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels
from steelblocks.ops.lwga import strip_gate
from steelblocks.ops.track import Running

from ..activation import SIGMOID, derivative, sigmoid
from ..batch_norm import find_statistics, norm_of, normalise, record_statistics, require_channels, saved_terms, terms_of
from ..launch import Launch, cdiv, kernel, planned, processors
from ..neighbours import dense, load_near, mask_near, pointers_near, spot_at, store_near, valid_near
from ..shapes import require_shape
from ..statistics import add_distances, empty_moments, merge_sums, start_distances, store_moments
from ..stencil import band_tiles, band_tiling, bands_of, correlate, stencil_of, sum_tap_grads
from ..tiles import Site, flat_view, load, program_share, site_of, store, tiles_in, tiling_over, zeros_over
from .strip_blur import add_pooled_grads, cells_at, coarse_size, pool_and_blur

_STENCIL = stencil_of(strip_gate.SIDE)
_SIDE, _REACH, _TAPS = tl.constexpr(strip_gate.SIDE), tl.constexpr(strip_gate.REACH), tl.constexpr(strip_gate.SIDE**2)
_STRIPS, _STRIP_WEIGHTS = tl.constexpr(strip_gate.STRIPS), tl.constexpr(strip_gate.STRIP_WEIGHTS)
_MERGED, _SUMMED = tl.constexpr(128), tl.constexpr(32)  # taps that a program merges; gradients that one finishes


class _GradFiltered(NamedTuple):
    """BatchNorm's input gradient, worked out as it is read: scale · grad_logits − shift − tilt · (filtered − mean)."""

    grad_logits: Any
    filtered: Any
    scale: Any
    mean: Any
    shift: Any
    tilt: Any


class _Grads(NamedTuple):
    """None for one that is not needed."""

    strips: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@triton.jit
def _tap_of(strip, weight):
    """Where one of a strip's weights lies in the stencil."""
    along = weight // 3 - 5
    across = weight % 3 - 1 - strip // 2 * along
    row, column = tl.where(strip % 2 == 0, along, across), tl.where(strip % 2 == 0, across, along)
    return (row + _REACH) * _SIDE + column + _REACH


@triton.jit
def _merge_strips(strips, taps, program, CHANNELS: tl.constexpr):
    """Each tap is the sum of the weights that `_tap_of` puts there."""
    item = program * _MERGED + tl.arange(0, _MERGED)
    row, column, channel = item // CHANNELS // _SIDE - _REACH, item // CHANNELS % _SIDE - _REACH, item % CHANNELS
    total = tl.zeros(item.shape, tl.float32)
    for strip in tl.static_range(_STRIPS):
        along, across = (row, column) if strip % 2 == 0 else (column, row)
        across += strip // 2 * along
        weights = strips + (channel * _STRIPS + strip) * _STRIP_WEIGHTS + 3 * (along + 5) + across + 1
        total += tl.load(weights, (tl.abs(along) <= 5) & (tl.abs(across) <= 1), 0.0).to(tl.float32)
    tl.store(taps + item, total, item < _TAPS * CHANNELS)


@kernel
def _strip_pool(input, strips, blurred, places, taps, height: tl.int32, width: tl.int32, TILE: tl.constexpr):
    """The first few programs merge the strips."""
    CHANNELS: tl.constexpr = TILE.map_channels
    program = tl.program_id(0) - (_TAPS * CHANNELS + _MERGED - 1) // _MERGED
    if program < 0:
        _merge_strips(strips, taps, tl.program_id(0), CHANNELS)
    else:
        site = site_of(program, coarse_size(height), coarse_size(width), TILE)
        values = pool_and_blur(input, places, site, height, width, CHANNELS)
        store(dense(blurred, CHANNELS), cells_at(site, height, width, CHANNELS).place, values)


@triton.jit
def _filter_tile(blurred, taps, filtered, spot, STENCIL: tl.constexpr, CHANNELS: tl.constexpr):
    rows = correlate(load_near, dense(blurred, CHANNELS), spot, taps, CHANNELS, STENCIL, False)
    for row in tl.static_range(STENCIL.rows):
        store_near(dense(filtered, CHANNELS), spot, row, 0, rows[row])
    return rows


@kernel
def _strip_filter(
    blurred,
    taps,
    filtered,
    moments,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    STENCIL: tl.constexpr,
    TILE: tl.constexpr,
):
    """The sizes are the coarse maps'. `moments` may be None."""
    part, parts, channel = program_share(TILE)
    spot = bands_of(part, channel, height, width, STENCIL, TILE)
    sums = start_distances(zeros_over(spot.y, channel), spot.place.valid)
    for tile in range(part, band_tiles(images, height, width, STENCIL, TILE), parts):
        bands = bands_of(tile, channel, height, width, STENCIL, TILE)
        rows = _filter_tile(blurred, taps, filtered, bands, STENCIL, TILE.map_channels)
        if moments is not None:
            if tile == part:
                sums = start_distances(rows[0], bands.place.valid)
            for row in tl.static_range(STENCIL.rows):
                sums = add_distances(sums, rows[row], valid_near(bands, row, 0))
    if moments is not None:
        store_moments(moments, part, channel, TILE.map_channels, sums)


@triton.jit
def _resized(fine, size):
    """⌊fine · coarse size / size⌋. Three times the coarse size is `size` and up to 2 more, so it needs no division."""
    return (fine + (fine * (3 * coarse_size(size) - size) >= size).to(tl.int32)) // 3


@triton.jit
def _first_gated(coarse, size):
    return 3 * coarse - ((coarse > 0) & (_resized(3 * coarse - 1, size) == coarse)).to(tl.int32)


@triton.jit
def _gated_block(site, height, width, CHANNELS: tl.constexpr):
    """The spot of the first of the fine pixels that each coarse one gates. They are at most 3×3."""
    return spot_at(
        site, _first_gated(site.y, height), _first_gated(site.x, width), height, width, site.channel, CHANNELS
    )


@triton.jit
def _is_gated(site, block, dy, dx):
    ours = (_resized(block.y + dy, block.height) == site.y) & (_resized(block.x + dx, block.width) == site.x)
    return ours[:, None] & mask_near(block, dy, dx)


@triton.jit
def _load_gated(view, site, block):
    """The nine tiles, with zeros for the pixels that another coarse one gates."""
    values = ()
    for k in tl.static_range(9):
        pointers = pointers_near(view, block, k // 3, k % 3)
        values += (tl.load(pointers, _is_gated(site, block, k // 3, k % 3), 0.0).to(tl.float32),)
    return values


@triton.jit
def _cells_of(tile, channel, height, width, TILE: tl.constexpr):
    site = site_of(tile * TILE.channel_blocks, coarse_size(height), coarse_size(width), TILE)
    return Site(site.image, site.y, site.x, channel)


@kernel
def _strip_apply(
    input,
    filtered,
    norm,
    moments,
    statistics,
    gate,
    result,
    moment_rows: tl.int32,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
):
    CHANNELS: tl.constexpr = TILE.map_channels
    part, parts, channel = program_share(TILE)
    found = find_statistics(norm, moments, moment_rows, channel, CHANNELS)
    if part == 0:
        record_statistics(norm, found, statistics, CHANNELS, channel, CHANNELS)
    terms = terms_of(norm, found, channel, CHANNELS)
    for tile in range(part, images * tiles_in(coarse_size(height) * coarse_size(width), TILE), parts):
        site = _cells_of(tile, channel, height, width, TILE)
        cells, block = cells_at(site, height, width, CHANNELS), _gated_block(site, height, width, CHANNELS)
        values = _load_gated(input, site, block)
        gates = sigmoid(normalise(load(dense(filtered, CHANNELS), cells.place), terms))
        store(dense(gate, CHANNELS), cells.place, gates)
        for k in tl.static_range(9):
            pointers = pointers_near(dense(result, CHANNELS), block, k // 3, k % 3)
            tl.store(pointers, values[k] * gates, _is_gated(site, block, k // 3, k % 3))


@kernel
def _strip_logit_grads(
    input,
    grad_output,
    filtered,
    norm,
    statistics,
    grad_logits,
    norm_partials,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
):
    """A row of `norm_partials` is 2×C: the gradients of the norm's weight and bias."""
    CHANNELS: tl.constexpr = TILE.map_channels
    part, parts, channel = program_share(TILE)
    terms = saved_terms(norm, statistics, channel, CHANNELS)
    grad_bias = zeros_over(tl.arange(0, TILE.pixels), channel)
    grad_weight = tl.zeros_like(grad_bias)
    for tile in range(part, images * tiles_in(coarse_size(height) * coarse_size(width), TILE), parts):
        site = _cells_of(tile, channel, height, width, TILE)
        cells, block = cells_at(site, height, width, CHANNELS), _gated_block(site, height, width, CHANNELS)
        inputs, grads = _load_gated(input, site, block), _load_gated(grad_output, site, block)
        values, grad = load(dense(filtered, CHANNELS), cells.place), inputs[0] * grads[0]
        for k in tl.static_range(1, 9):
            grad += inputs[k] * grads[k]
        grad *= derivative(normalise(values, terms), SIGMOID)
        store(dense(grad_logits, CHANNELS), cells.place, grad)
        grad_weight += grad * (values - terms.mean[None, :])
        grad_bias += grad
    row = norm_partials + part * (2 * CHANNELS) + channel
    tl.store(row, tl.sum(grad_weight, 0) * terms.inverse_std, channel < CHANNELS)
    tl.store(row + CHANNELS, tl.sum(grad_bias, 0), channel < CHANNELS)


@triton.jit
def _read_grad_filtered(source, spot, dy, dx):
    grad = source.scale * load_near(source.grad_logits, spot, dy, dx) - source.shift
    grad -= source.tilt * (load_near(source.filtered, spot, dy, dx) - source.mean)
    return tl.where(mask_near(spot, dy, dx), grad, 0.0)


@kernel
def _strip_filter_grads(
    grad_logits,
    filtered,
    blurred,
    taps,
    norm,
    statistics,
    norm_partials,
    grad_blurred,
    tap_partials,
    norm_rows: tl.int32,
    per_value,
    turns: tl.int32,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    STENCIL: tl.constexpr,
    TILE: tl.constexpr,
):
    """Along axis 1, `turns` programs share a part's transpose, and each later one takes a column of the taps.

    The sizes are the coarse maps', and `per_value` is one over the number of values in a channel. Either output may be
    None. A row of `tap_partials` is taps × channels.
    """
    CHANNELS: tl.constexpr = TILE.map_channels
    share = program_share(TILE)
    part, parts, channel = share
    terms = saved_terms(norm, statistics, channel, CHANNELS)
    shift, tilt = tl.zeros_like(terms.scale), tl.zeros_like(terms.scale)
    if norm.mean is None:
        tilt = merge_sums(norm_partials, norm_rows, 2 * CHANNELS, channel, CHANNELS) * terms.inverse_std
        shift = merge_sums(norm_partials + CHANNELS, norm_rows, 2 * CHANNELS, channel, CHANNELS)
    scale = terms.scale[None, :]
    source = _GradFiltered(
        dense(grad_logits, CHANNELS),
        dense(filtered, CHANNELS),
        scale,
        terms.mean[None, :],
        shift[None, :] * per_value * scale,
        tilt[None, :] * per_value * scale,
    )
    column = tl.program_id(1) - turns
    if column < 0:
        if grad_blurred is not None:
            tiles = band_tiles(images, height, width, STENCIL, TILE)
            for tile in range(tl.program_id(1) * parts + part, tiles, turns * parts):
                bands = bands_of(tile, channel, height, width, STENCIL, TILE)
                rows = correlate(_read_grad_filtered, source, bands, taps, CHANNELS, STENCIL, True)
                for row in tl.static_range(STENCIL.rows):
                    store_near(dense(grad_blurred, CHANNELS), bands, row, 0, rows[row])
    elif tap_partials is not None:
        targets, input = tap_partials + part * (_TAPS * CHANNELS) + channel, dense(blurred, CHANNELS)
        sum_tap_grads(
            _read_grad_filtered, source, input, targets, CHANNELS, column, share, images, height, width, STENCIL, TILE
        )


@triton.jit
def _finish_grads(grads, norm_partials, tap_partials, norm_rows, tap_rows, program, CHANNELS: tl.constexpr):
    """The first programs take the norm's channels, and the others the strips' weights, with channels fastest."""
    NORM_ITEMS: tl.constexpr = (CHANNELS + _SUMMED - 1) // _SUMMED * _SUMMED
    item = program * _SUMMED + tl.arange(0, _SUMMED)
    if program * _SUMMED < NORM_ITEMS:
        if grads.weight is not None:
            tl.store(
                grads.weight + item, merge_sums(norm_partials, norm_rows, 2 * CHANNELS, item, CHANNELS), item < CHANNELS
            )
        if grads.bias is not None:
            grad_bias = merge_sums(norm_partials + CHANNELS, norm_rows, 2 * CHANNELS, item, CHANNELS)
            tl.store(grads.bias + item, grad_bias, item < CHANNELS)
    elif grads.strips is not None:
        weight, channel = (item - NORM_ITEMS) // CHANNELS, (item - NORM_ITEMS) % CHANNELS
        exists = weight < _STRIPS * _STRIP_WEIGHTS
        tap = tl.where(exists, _tap_of(weight // _STRIP_WEIGHTS, weight % _STRIP_WEIGHTS), 0)
        sums = merge_sums(tap_partials, tap_rows, _TAPS * CHANNELS, tap * CHANNELS + channel, _TAPS * CHANNELS)
        tl.store(grads.strips + channel * (_STRIPS * _STRIP_WEIGHTS) + weight, sums, exists)


@kernel
def _strip_input_grad(
    grad_output,
    gate,
    grad_blurred,
    places,
    grad_input,
    norm_partials,
    tap_partials,
    grads,
    norm_rows: tl.int32,
    tap_rows: tl.int32,
    finishers: tl.int32,
    height: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
):
    """The first `finishers` programs finish the weights' gradients. `grad_input` may be None."""
    CHANNELS: tl.constexpr = TILE.map_channels
    if tl.program_id(0) < finishers:
        _finish_grads(grads, norm_partials, tap_partials, norm_rows, tap_rows, tl.program_id(0), CHANNELS)
    elif grad_input is not None:
        rows, columns = coarse_size(height), coarse_size(width)
        site = site_of(tl.program_id(0) - finishers, rows, columns, TILE)
        fine, totals = spot_at(site, 3 * site.y, 3 * site.x, height, width, site.channel, CHANNELS), ()
        for k in tl.static_range(9):
            i, j = _resized(fine.y + k // 3, height), _resized(fine.x + k % 3, width)
            gates = load(dense(gate, CHANNELS), spot_at(site, i, j, rows, columns, site.channel, CHANNELS).place)
            totals += (gates * load_near(grad_output, fine, k // 3, k % 3),)
        totals = add_pooled_grads(totals, grad_blurred, places, site, fine, CHANNELS)
        for k in tl.static_range(9):
            store_near(dense(grad_input, CHANNELS), fine, k // 3, k % 3, totals[k])


class _Plan:
    """The launches of both passes. `needs` says which of x and the strips get a gradient."""

    def __init__(self, x: Tensor, needs: Sequence[bool] = (True, True)) -> None:
        images, channels, height, width = x.shape
        coarse, resident = (strip_gate.coarse_size(height), strip_gate.coarse_size(width)), processors(x.device)
        cells = tiling_over(images, channels, coarse[0] * coarse[1], 512, 32)
        bands = band_tiling(images, channels, *coarse, _STENCIL)
        fine_sizes, coarse_sizes = (height, width, cells.tile), (images, *coarse, _STENCIL, bands.tile)
        cell_blocks, band_blocks = cells.tile.channel_blocks, bands.tile.channel_blocks
        self.moment_rows, self.norm_rows = bands.parts(2 * resident), cells.parts(2 * resident)
        self.tap_rows = bands.parts(resident // 3)

        self.pool = Launch(_strip_pool, (cdiv(_TAPS.value * channels, _MERGED.value) + cells.grid[0],), *fine_sizes)
        self.filter = Launch(_strip_filter, (self.moment_rows * band_blocks,), *coarse_sizes)
        grid = (cells.parts(3 * resident) * cell_blocks,)
        self.apply = Launch(_strip_apply, grid, self.moment_rows, images, *fine_sizes)

        self.logit_grads = Launch(_strip_logit_grads, (self.norm_rows * cell_blocks,), images, *fine_sizes)
        turns = min(cdiv(bands.tiles, self.tap_rows), strip_gate.SIDE) * needs[0]
        self.filter_grads = Launch(
            _strip_filter_grads,
            (self.tap_rows * band_blocks, turns + strip_gate.SIDE * needs[1]),
            *(self.norm_rows, 1 / (images * cells.pixels), turns, *coarse_sizes),
        )
        weights = channels * strip_gate.STRIPS * strip_gate.STRIP_WEIGHTS * needs[1]
        finishers = cdiv(channels, _SUMMED.value) + cdiv(weights, _SUMMED.value)
        grid = (finishers + cells.grid[0] * needs[0],)
        self.input_grad = Launch(_strip_input_grad, grid, self.norm_rows, self.tap_rows, finishers, *fine_sizes)


def saved(x: Tensor, *_: Tensor | None, **options: Any) -> list[Tensor]:
    """The place of each window's maximum, and the strips merged into one window."""
    n, channels, height, width = x.shape
    places = x.new_empty((n, height, width, channels), dtype=torch.uint8)
    return [places, x.new_empty((strip_gate.SIDE**2, channels), dtype=torch.float32)]


def forward(
    x: Tensor,
    strips: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    *,
    eps: float,
    running: Sequence[Running | None] = (None,),
) -> list[Tensor]:
    input, strips, norm = flat_view(x), strips.contiguous(), norm_of(weight, bias, mean, variance, eps, running[0])
    require_shape("the strips", (x.shape[1], strip_gate.STRIPS, strip_gate.STRIP_WEIGHTS), strips)
    require_channels(x.shape[1], norm)
    described = [input.pointer, strips, *[item if isinstance(item, Tensor) else None for item in norm]]
    plan = planned(_Plan, described, (x.shape, x.device), x)
    result, statistics = empty_pixels(x, *x.shape), x.new_empty((1, 2, x.shape[1]), dtype=torch.float32)
    blurred, filtered, gate = [strip_gate.empty_coarse(x) for _ in range(3)]
    places, taps = saved(x)
    moments = empty_moments(x, plan.moment_rows, x.shape[1]) if norm.mean is None else None
    plan.pool(input, strips, blurred, places, taps)
    plan.filter(blurred, taps, filtered, moments)
    plan.apply(input, filtered, norm, moments, statistics, gate, result)
    return [result, statistics, blurred, filtered, gate, places, taps]


def backward(
    grad_output: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    x: Tensor,
    strips: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    *,
    eps: float,
) -> list[Tensor | None]:
    statistics, blurred, filtered, gate, places, taps = extras
    input, grad, norm = flat_view(x), flat_view(grad_output), norm_of(weight, bias, mean, variance, eps)
    described = input.pointer, grad.pointer, strips, norm.weight, norm.bias, norm.mean, norm.variance, *extras
    plan = planned(_Plan, described, (x.shape, x.device, *needs), x, needs)
    grads = _Grads(
        *[t.new_empty(t.shape) if need else None for t, need in zip((strips, weight, bias), needs[1:4], strict=True)]
    )
    grad_input, grad_blurred = (empty_pixels(x, *x.shape), torch.empty_like(gate)) if needs[0] else (None, None)
    grad_logits, norm_partials = torch.empty_like(gate), gate.new_empty((plan.norm_rows, 2, x.shape[1]))
    tap_partials = taps.new_empty((plan.tap_rows, *taps.shape)) if needs[1] else None
    plan.logit_grads(input, grad, filtered, norm, statistics, grad_logits, norm_partials)
    if needs[0] or needs[1]:
        plan.filter_grads(
            grad_logits, filtered, blurred, taps, norm, statistics, norm_partials, grad_blurred, tap_partials
        )
    plan.input_grad(grad, gate, grad_blurred, places, grad_input, norm_partials, tap_partials, grads)
    return [grad_input, *grads, None, None]
