"""The selective-kernel unit's backward kernels, which mirror the forward ones.

They store the gradient at each layer's output. One launch then sums every weight's gradient over parts of the batch,
and writes a row of partial sums for each part: each layer's weight as it lies in memory, then its bias.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..activation import derivative
from ..dot import dot
from ..launch import kernel
from ..neighbours import dense, load_near, store_near
from ..statistics import merge_sums
from ..stencil import bands_of, correlate, sum_tap_grads
from ..tiles import Place, Share, load, program_share, store, zeros_over
from .pool import covering_site, load_at_winners, pooled_site, store_at_winners, windows_at
from .selective_tiles import (
    LANES,
    half_place,
    lanes_spot,
    load_winners,
    multiply,
    place_in,
    project,
    select,
    select_offset,
    whole_place,
)


class Operands(NamedTuple):
    """What a layer's gradients are sums of, where they start in a row of partial sums, and its first job."""

    input: Any
    grad_output: Any
    start: int
    first_job: int


class Products(NamedTuple):
    """A kernel's `PRODUCTS`: the tiles of the 1×1 convolutions' gradients."""

    pixels: int
    channels: int
    half: int


@triton.jit
def _transposed(values, stored, weight, target, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, UNIT: tl.constexpr):
    """The gradient at a 1×1 convolution's input, from `values` at its output."""
    return multiply(values, stored, weight, target, OUTPUTS, INPUTS, UNIT.precision, True)


@kernel
def _selective_output_grads(
    grad_output,
    winners,
    features,
    near_reduced,
    far_reduced,
    gates,
    blended,
    expand,
    project_out_weight,
    grad_projected,
    grad_expanded,
    grad_features,
    grad_blended,
    grad_logits,
    height: tl.int32,
    width: tl.int32,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """From the unpool back to the gates' logits, whose gradients fill two lanes each."""
    CHANNELS: tl.constexpr = UNIT.channels
    site = pooled_site(tl.program_id(0), height, width, TILE)
    whole, half = whole_place(site, height, width, UNIT), half_place(site, height, width, UNIT)
    windows = windows_at(site, height, width, CHANNELS)
    grad = load_at_winners(grad_output, windows, load_winners(winners, whole, CHANNELS))
    store(dense(grad_projected, CHANNELS), whole, grad)
    grad = _transposed(grad, grad_projected, project_out_weight, whole, CHANNELS, CHANNELS, UNIT)
    expanded = project(
        load(dense(blended, UNIT.half), half), blended, expand, whole, UNIT.half, CHANNELS, UNIT.precision
    )
    store(dense(grad_features, CHANNELS), whole, grad * expanded)
    grad *= load(dense(features, CHANNELS), whole)
    store(dense(grad_expanded, CHANNELS), whole, grad)
    grad = _transposed(grad, grad_expanded, expand.weight, half, CHANNELS, UNIT.half, UNIT)
    store(dense(grad_blended, UNIT.half), half, grad)
    grad_near_gate = tl.sum(grad * load(dense(near_reduced, UNIT.half), half), 1, keep_dims=True)
    grad_far_gate = tl.sum(grad * load(dense(far_reduced, UNIT.half), half), 1, keep_dims=True)
    lanes = lanes_spot(site, height, width).place
    gate = load(dense(gates, 2), place_in(lanes, lanes.channel // 2, 2))
    grad_gate = tl.where(lanes.channel[None, :] < 2, grad_near_gate, grad_far_gate)
    store(dense(grad_logits, LANES), lanes, grad_gate * gate * (1.0 - gate))


@kernel
def _selective_summary_grads(
    grad_logits,
    grad_blended,
    gates,
    holders,
    taps,
    reduce_weights,
    grads_reduced,
    grads,
    height: tl.int32,
    width: tl.int32,
    STENCIL: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """Back through the select convolution, the summary and the reductions. The pairs are `near`'s and `far`'s."""
    site = pooled_site(tl.program_id(0), height, width, TILE)
    whole, half = whole_place(site, height, width, UNIT), half_place(site, height, width, UNIT)
    lanes = select(grad_logits, taps, lanes_spot(site, height, width), STENCIL, UNIT, True)
    grad_mean, grad_maximum = tl.split(tl.sum(lanes, 1))
    holder = tl.load(holders + half.pixel, half.valid, 0)[:, None]
    from_blend = load(dense(grad_blended, UNIT.half), half)
    for view in tl.static_range(2):
        gate = tl.load(gates + 2 * half.pixel + view, half.valid, 0.0)[:, None]
        grad = gate * from_blend + grad_mean[:, None] * (1 / UNIT.channels)
        grad += tl.where(holder == half.channel[None, :] + view * UNIT.half, grad_maximum[:, None], 0.0)
        store(dense(grads_reduced[view], UNIT.half), half, grad)
        grad = _transposed(grad, grads_reduced[view], reduce_weights[view], whole, UNIT.half, UNIT.channels, UNIT)
        store(dense(grads[view], UNIT.channels), whole, grad)


@kernel
def _selective_filter_grad(
    grad_output,
    taps,
    hidden,
    grad_input,
    height: tl.int32,
    width: tl.int32,
    FIRST_TAP: tl.constexpr,
    STENCIL: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """Adds a filter's transpose to `grad_input`, and takes the sum back through the activation of any `hidden`.

    The sizes are the pooled maps'.
    """
    CHANNELS: tl.constexpr = TILE.map_channels
    tile, _, channel = program_share(TILE)
    bands, own = bands_of(tile, channel, height, width, STENCIL, TILE), taps + FIRST_TAP * CHANNELS
    rows = correlate(load_near, dense(grad_output, CHANNELS), bands, own, CHANNELS, STENCIL, True)
    totals = ()
    for row in tl.static_range(STENCIL.rows):
        total = rows[row] + load_near(dense(grad_input, CHANNELS), bands, row * STENCIL.dilation, 0)
        if hidden is not None:
            total *= derivative(load_near(dense(hidden, CHANNELS), bands, row * STENCIL.dilation, 0), ACTIVATION)
        totals += (total,)  # type: ignore[assignment]
    for row in tl.static_range(STENCIL.rows):
        store_near(dense(grad_input, CHANNELS), bands, row * STENCIL.dilation, 0, totals[row])


@triton.jit
def _filter_job(operands, row, images, height, width, STENCIL: tl.constexpr, TILE: tl.constexpr):
    """A job is one column of the window for one block of channels."""
    CHANNELS: tl.constexpr = TILE.map_channels
    TAPS: tl.constexpr = STENCIL.size * STENCIL.size
    job = tl.program_id(1) - operands.first_job
    if (job >= 0) & (job < STENCIL.size * TILE.channel_blocks):
        column, channel = job % STENCIL.size, job // STENCIL.size * TILE.channels + tl.arange(0, TILE.channels)
        share, sums = Share(tl.program_id(0), tl.num_programs(0), channel), row + operands.start
        maps = dense(operands.grad_output, CHANNELS), dense(operands.input, CHANNELS)
        grad_bias = sum_tap_grads(
            load_near, *maps, sums + channel * TAPS, 1, column, share, images, height, width, STENCIL, TILE
        )
        tl.store(sums + CHANNELS * TAPS + channel, grad_bias, (channel < CHANNELS) & (column == 0))


@triton.jit
def _select_job(operands, row, images, height, width, STENCIL: tl.constexpr, TILE: tl.constexpr, UNIT: tl.constexpr):
    """A job is one column of the window."""
    job = tl.program_id(1) - operands.first_job
    if (job >= 0) & (job < STENCIL.size):
        lane = tl.arange(0, LANES)
        share, sums = Share(tl.program_id(0), tl.num_programs(0), lane), row + operands.start
        maps = dense(operands.grad_output, LANES), dense(operands.input, LANES)
        targets, step = sums + select_offset(lane, 0, UNIT), select_offset(0, 1, UNIT)
        grad_bias = sum_tap_grads(load_near, *maps, targets, step, job, share, images, height, width, STENCIL, TILE)
        tl.store(sums + LANES * STENCIL.size * STENCIL.size + lane // 2, grad_bias, (lane % 2 == 0) & (job == 0))


@triton.jit
def _product_job(
    operands,
    row,
    pixels,
    INPUTS: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A job is one block of a 1×1 convolution's weight."""
    ACROSS: tl.constexpr = (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK
    JOBS: tl.constexpr = (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK * ACROSS
    job = tl.program_id(1) - operands.first_job
    if (job >= 0) & (job < JOBS):
        input = job % ACROSS * INPUT_BLOCK + tl.arange(0, INPUT_BLOCK)
        output = job // ACROSS * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
        grad_weight, grad_bias = zeros_over(output, input), zeros_over(tl.arange(0, PIXELS), output)
        for tile in range(tl.program_id(0), tl.cdiv(pixels, PIXELS).to(tl.int32), tl.num_programs(0)):
            pixel = tl.cast(tile, tl.int64) * PIXELS + tl.arange(0, PIXELS)
            place = Place(0, pixel, 0, pixel < pixels, 0)
            grads = load(dense(operands.grad_output, OUTPUTS), place_in(place, output, OUTPUTS))
            values = load(dense(operands.input, INPUTS), place_in(place, input, INPUTS))
            grad_weight = dot(tl.trans(grads), values, grad_weight, operands.input.dtype.element_ty, PRECISION)
            grad_bias += grads
        sums = row + operands.start
        exists = (output < OUTPUTS)[:, None] & (input < INPUTS)[None, :]
        tl.store(sums + output[:, None] * INPUTS + input[None, :], grad_weight, exists)
        tl.store(sums + OUTPUTS * INPUTS + output, tl.sum(grad_bias, 0), (output < OUTPUTS) & (job % ACROSS == 0))


@kernel
def _selective_weight_grads(
    layers,
    partials,
    pitch,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    NEAR: tl.constexpr,
    FAR: tl.constexpr,
    BANDS: tl.constexpr,
    SELECT: tl.constexpr,
    SELECT_BANDS: tl.constexpr,
    PRODUCTS: tl.constexpr,
    UNIT: tl.constexpr,
):
    """`layers` has each layer's `Operands`. Axis 0 counts parts and axis 1 jobs. The sizes are the pooled maps'."""
    row, pixels = partials + tl.program_id(0) * pitch, images.to(tl.int64) * height * width
    _filter_job(layers.far, row, images, height, width, FAR, BANDS)
    _filter_job(layers.near, row, images, height, width, NEAR, BANDS)
    _select_job(layers.select, row, images, height, width, SELECT, SELECT_BANDS, UNIT)
    WHOLE: tl.constexpr = UNIT.channels
    HALF: tl.constexpr = UNIT.half
    WIDE: tl.constexpr = PRODUCTS.channels
    NARROW: tl.constexpr = PRODUCTS.half
    PIXELS: tl.constexpr = PRODUCTS.pixels
    _product_job(layers.project_in, row, pixels, WHOLE, WIDE, WHOLE, WIDE, PIXELS, UNIT.precision)
    _product_job(layers.project_out, row, pixels, WHOLE, WIDE, WHOLE, WIDE, PIXELS, UNIT.precision)
    _product_job(layers.reduce_near, row, pixels, WHOLE, WIDE, HALF, NARROW, PIXELS, UNIT.precision)
    _product_job(layers.reduce_far, row, pixels, WHOLE, WIDE, HALF, NARROW, PIXELS, UNIT.precision)
    _product_job(layers.expand, row, pixels, HALF, NARROW, WHOLE, WIDE, PIXELS, UNIT.precision)


@triton.jit
def _finish_grads(grads, partials, parts, pitch, SIZES: tl.constexpr, SUMMED: tl.constexpr):
    column = tl.program_id(0) * SUMMED + tl.arange(0, SUMMED)
    sums = merge_sums(partials, parts, pitch, column, pitch)
    for index in tl.static_range(len(grads)):
        tl.store(grads[index] + column, sums, (column >= 0) & (column < SIZES[index]))
        column -= SIZES[index]


@kernel
def _selective_input_grad(
    grad_output,
    winners,
    grad_hidden,
    project_in_weight,
    grad_input,
    partials,
    grads,
    parts: tl.int32,
    pitch,
    finishers: tl.int32,
    height: tl.int32,
    width: tl.int32,
    SIZES: tl.constexpr,
    SUMMED: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """The first `finishers` programs sum `partials` into `grads`. Either that or `grad_input` may be None."""
    CHANNELS: tl.constexpr = UNIT.channels
    if tl.program_id(0) < finishers:
        if partials is not None:
            _finish_grads(grads, partials, parts, pitch, SIZES, SUMMED)
    elif grad_input is not None:
        site = covering_site(tl.program_id(0) - finishers, height, width, TILE)
        place, windows = whole_place(site, height, width, UNIT), windows_at(site, height, width, CHANNELS)
        grad = load(dense(grad_hidden, CHANNELS), place)
        grad = _transposed(grad, grad_hidden, project_in_weight, place, CHANNELS, CHANNELS, UNIT)
        store_at_winners(
            dense(grad_input, CHANNELS), windows, load_winners(winners, place, CHANNELS), grad, grad_output
        )
