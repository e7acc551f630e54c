"""The selective-kernel unit's forward kernels. Their maps are those of `ops.lwga.selective_kernel.Saved`."""

import triton
import triton.language as tl

from ..activation import activate, sigmoid
from ..launch import kernel
from ..neighbours import dense, load_near, store_near
from ..stencil import bands_of, correlate
from ..tiles import load, load_row, program_share, store
from .pool import covering_site, find_maxima, pooled_site, store_at_winners, windows_at
from .selective_tiles import (
    FAR_TAPS,
    LANES,
    NEAR_TAPS,
    SELECT_TAPS,
    half_place,
    lanes_spot,
    load_winners,
    place_in,
    project,
    select,
    select_offset,
    whole_place,
)

LISTED = tl.constexpr(256)  # taps that a program copies


@triton.jit
def _list_taps(near, far, select_weight, taps, UNIT: tl.constexpr):
    item = tl.program_id(0) * LISTED + tl.arange(0, LISTED)
    tap, channel = item // UNIT.channels, item % UNIT.channels
    is_near, is_far = tap < NEAR_TAPS, (tap >= NEAR_TAPS) & (tap < NEAR_TAPS + FAR_TAPS)
    rest = item - (NEAR_TAPS + FAR_TAPS) * UNIT.channels
    is_select = (rest >= 0) & (rest < SELECT_TAPS * LANES)
    values = tl.load(near + channel * NEAR_TAPS + tap, is_near, 0.0).to(tl.float32)
    values += tl.load(far + channel * FAR_TAPS + (tap - NEAR_TAPS), is_far, 0.0).to(tl.float32)
    values += tl.load(select_weight + select_offset(rest % LANES, rest // LANES, UNIT), is_select, 0.0).to(tl.float32)
    tl.store(taps + item, values, rest < SELECT_TAPS * LANES)


@kernel
def _selective_features(
    input,
    project_in,
    near_weight,
    far_weight,
    select_weight,
    pooled,
    winners,
    hidden,
    features,
    taps,
    listers: tl.int32,
    height: tl.int32,
    width: tl.int32,
    ACTIVATION: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """The pool, `project_in` and the activation. The first `listers` programs copy the windows' weights to `taps`."""
    CHANNELS: tl.constexpr = UNIT.channels
    if tl.program_id(0) < listers:
        _list_taps(near_weight, far_weight, select_weight, taps, UNIT)
    else:
        site = pooled_site(tl.program_id(0) - listers, height, width, TILE)
        place = whole_place(site, height, width, UNIT)
        maxima, winner = find_maxima(input, windows_at(site, height, width, CHANNELS))
        maxima = tl.where(place.mask, maxima, 0.0)
        store(dense(pooled, CHANNELS), place, maxima)
        store(dense(winners, CHANNELS), place, winner)
        values = project(maxima, pooled, project_in, place, CHANNELS, CHANNELS, UNIT.precision)
        store(dense(hidden, CHANNELS), place, values)
        store(dense(features, CHANNELS), place, activate(values, ACTIVATION))


@kernel
def _selective_filter(
    input,
    taps,
    bias,
    result,
    height: tl.int32,
    width: tl.int32,
    FIRST_TAP: tl.constexpr,
    STENCIL: tl.constexpr,
    TILE: tl.constexpr,
):
    """`near` or `far`. The sizes are the pooled maps'."""
    CHANNELS: tl.constexpr = TILE.map_channels
    tile, _, channel = program_share(TILE)
    bands = bands_of(tile, channel, height, width, STENCIL, TILE)
    offset = load_row(bias, channel, CHANNELS)[None, :]
    rows = correlate(load_near, dense(input, CHANNELS), bands, taps + FIRST_TAP * CHANNELS, CHANNELS, STENCIL, False)
    for row in tl.static_range(STENCIL.rows):
        store_near(dense(result, CHANNELS), bands, row * STENCIL.dilation, 0, rows[row] + offset)


@triton.jit
def _reduced(input, layer, result, whole, half, UNIT: tl.constexpr):
    values = load(dense(input, UNIT.channels), whole)
    values = project(values, input, layer, half, UNIT.channels, UNIT.half, UNIT.precision)
    store(dense(result, UNIT.half), half, values)
    return values


@kernel
def _selective_summary(
    near,
    far,
    reduce_near,
    reduce_far,
    near_reduced,
    far_reduced,
    summary,
    holders,
    height: tl.int32,
    width: tl.int32,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """Both reductions, and the mean and the maximum of their channels."""
    site = pooled_site(tl.program_id(0), height, width, TILE)
    whole, half = whole_place(site, height, width, UNIT), half_place(site, height, width, UNIT)
    first = _reduced(near, reduce_near, near_reduced, whole, half, UNIT)
    second = _reduced(far, reduce_far, far_reduced, whole, half, UNIT)
    channel = half.channel[None, :]
    mean = tl.sum(tl.where(channel < UNIT.half, first + second, 0.0), 1, keep_dims=True) * (1 / UNIT.channels)
    maximum = tl.max(tl.where(channel < UNIT.half, tl.maximum(first, second), -float("inf")), 1, keep_dims=True)
    holder = tl.where(first == maximum, channel, tl.where(second == maximum, channel + UNIT.half, UNIT.channels))
    tl.store(holders + half.pixel, tl.min(tl.where(channel < UNIT.half, holder, UNIT.channels), 1), half.valid)
    lanes = lanes_spot(site, height, width).place
    store(dense(summary, LANES), lanes, tl.where(lanes.channel[None, :] % 2 == 0, mean, maximum))


@kernel
def _selective_output(
    input,
    winners,
    features,
    near_reduced,
    far_reduced,
    summary,
    taps,
    select_bias,
    expand,
    project_out,
    gates,
    blended,
    gated,
    result,
    height: tl.int32,
    width: tl.int32,
    STENCIL: tl.constexpr,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
):
    """The gates, the blend, `expand`, the product with the features, `project_out` and the unpool."""
    CHANNELS: tl.constexpr = UNIT.channels
    site = covering_site(tl.program_id(0), height, width, TILE)
    whole, half = whole_place(site, height, width, UNIT), half_place(site, height, width, UNIT)
    logits = tl.sum(select(summary, taps, lanes_spot(site, height, width), STENCIL, UNIT, False), 2)
    both = sigmoid(logits + load_row(select_bias, tl.arange(0, 2), 2)[None, :])
    store(dense(gates, 2), place_in(whole, tl.arange(0, 2), 2), both)
    near_gate, far_gate = tl.split(both)
    values = near_gate[:, None] * load(dense(near_reduced, UNIT.half), half)
    values += far_gate[:, None] * load(dense(far_reduced, UNIT.half), half)
    store(dense(blended, UNIT.half), half, values)
    values = project(values, blended, expand, whole, UNIT.half, CHANNELS, UNIT.precision)
    values *= load(dense(features, CHANNELS), whole)
    store(dense(gated, CHANNELS), whole, values)
    values = project(values, gated, project_out, whole, CHANNELS, CHANNELS, UNIT.precision)
    winner = load_winners(winners, whole, CHANNELS)
    store_at_winners(dense(result, CHANNELS), windows_at(site, height, width, CHANNELS), winner, values, input)
