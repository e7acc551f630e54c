"""The kernels of `norm_act`. Each takes a tuple with a view of each branch, and one with each branch's `Norm`."""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc, index"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activation import activate, derivative
from .batch_norm import find_statistics, normalise, record_statistics, saved_terms, terms_of
from .launch import kernel
from .statistics import add_distances, merge_sums, start_distances, store_moments
from .tiles import View, load, locate, program_share, store, tiles_in, zeros_over


class Grads(NamedTuple):
    """Where a branch's gradients go; None for one that is not needed."""

    input: View | None
    weight: Tensor | None
    bias: Tensor | None


@triton.jit
def _map_moments(view, moments, images, pixels, TILE: tl.constexpr):
    part, parts, channel = program_share(TILE)
    place = locate(part, channel, pixels, TILE)
    sums = start_distances(load(view, place), place.valid)
    for tile in tl.range(part, images * tiles_in(pixels, TILE), parts, num_stages=3):
        own = locate(tile, channel, pixels, TILE)
        sums = add_distances(sums, load(view, own), own.valid)
    store_moments(moments, tl.program_id(1) * parts + part, channel, TILE.map_channels, sums)


@kernel
def norm_act_moments(maps, moments, images: tl.int32, pixels: tl.int64, TILE: tl.constexpr):
    """Axis 1 of the grid counts the branches."""
    for index in tl.static_range(len(maps)):
        if tl.program_id(1) == index:
            _map_moments(maps[index], moments, images, pixels, TILE)


@triton.jit
def _forward_terms(norms, INDEX: tl.constexpr, moments, rows, statistics, part, channel, CHANNELS: tl.constexpr):
    moments += INDEX * 3 * CHANNELS * tl.cast(rows, tl.int64)
    found = find_statistics(norms[INDEX], moments, rows, channel, CHANNELS)
    if part == 0:
        record_statistics(norms[INDEX], found, statistics + 2 * INDEX * CHANNELS, CHANNELS, channel, CHANNELS)
    return terms_of(norms[INDEX], found, channel, CHANNELS)


@kernel
def norm_act_forward(
    result,
    skip,
    maps,
    norms,
    moments,
    statistics,
    rows: tl.int32,
    images: tl.int32,
    pixels: tl.int64,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
):
    """`moments` has `rows` rows for each branch."""
    part, parts, channel = program_share(TILE)
    terms = [
        _forward_terms(norms, index, moments, rows, statistics, part, channel, TILE.map_channels)
        for index in (0, 1, 2)[: len(maps)]
    ]
    for tile in range(part, images * tiles_in(pixels, TILE), parts):
        place = locate(tile, channel, pixels, TILE)
        total = normalise(load(maps[0], place), terms[0])
        for branch in tl.static_range(1, len(maps)):
            total += normalise(load(maps[branch], place), terms[branch])
        total = activate(total, KIND)
        if skip is not None:
            total += load(skip, place)
        store(result, place, total)


@triton.jit
def _branch_terms(maps, norms, statistics, channel, CHANNELS: tl.constexpr):
    """Each branch's terms, and the sum of their biases."""
    terms = [saved_terms(norms[i], statistics + 2 * i * CHANNELS, channel, CHANNELS) for i in (0, 1, 2)[: len(maps)]]
    bias = terms[0].bias
    for index in tl.static_range(1, len(maps)):
        bias += terms[index].bias
    return terms, bias


@triton.jit
def _grad_of_sum(grad_output, maps, place, terms, bias, KIND: tl.constexpr):
    """The gradient at the activation's input, which is zero past the map's end, and each branch less its mean."""
    centred, total = (), tl.broadcast_to(bias[None, :], place.mask.shape)
    for index in tl.static_range(len(maps)):
        centred += (load(maps[index], place) - terms[index].mean[None, :],)
        total += centred[index] * terms[index].scale[None, :]
    return load(grad_output, place) * derivative(total, KIND), centred


@kernel
def norm_act_sums(
    grad_output,
    maps,
    norms,
    statistics,
    partials,
    images: tl.int32,
    pixels: tl.int64,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
):
    """A row of `partials` is (1 + branches)×C: the gradient of every bias, then that of each weight."""
    CHANNELS: tl.constexpr = TILE.map_channels
    part, parts, channel = program_share(TILE)
    terms, bias = _branch_terms(maps, norms, statistics, channel, CHANNELS)
    grad_bias = zeros_over(tl.arange(0, TILE.pixels), channel)
    grad_weights = (grad_bias,) * len(maps)
    for tile in range(part, images * tiles_in(pixels, TILE), parts):
        grad, centred = _grad_of_sum(grad_output, maps, locate(tile, channel, pixels, TILE), terms, bias, KIND)
        grad_bias += grad
        added = ()
        for branch in tl.static_range(len(maps)):
            added += (grad_weights[branch] + grad * centred[branch],)
        grad_weights = added
    row = partials + part.to(tl.int64) * ((1 + len(maps)) * CHANNELS) + channel
    tl.store(row, tl.sum(grad_bias, 0), channel < CHANNELS)
    for index in tl.static_range(len(maps)):
        tl.store(
            row + (1 + index) * CHANNELS, tl.sum(grad_weights[index], 0) * terms[index].inverse_std, channel < CHANNELS
        )


@kernel
def norm_act_backward(
    grad_output,
    maps,
    norms,
    statistics,
    partials,
    grads,
    rows: tl.int32,
    per_value,
    images: tl.int32,
    pixels: tl.int64,
    TILE: tl.constexpr,
    KIND: tl.constexpr,
):
    """`per_value` is one over the number of values in a channel."""
    CHANNELS: tl.constexpr = TILE.map_channels
    PITCH: tl.constexpr = (1 + len(maps)) * CHANNELS
    part, parts, channel = program_share(TILE)
    terms, bias = _branch_terms(maps, norms, statistics, channel, CHANNELS)
    if partials is not None:
        grad_bias, projections = merge_sums(partials, rows, PITCH, channel, CHANNELS), ()
        for index in tl.static_range(len(maps)):
            grad_weight = merge_sums(partials + (1 + index) * CHANNELS, rows, PITCH, channel, CHANNELS)
            projections += (grad_weight * terms[index].inverse_std * per_value,)
            if grads[index].weight is not None:
                tl.store(grads[index].weight + channel, grad_weight, (channel < CHANNELS) & (part == 0))
            if grads[index].bias is not None:
                tl.store(grads[index].bias + channel, grad_bias, (channel < CHANNELS) & (part == 0))
    for tile in range(part, images * tiles_in(pixels, TILE), parts):
        place = locate(tile, channel, pixels, TILE)
        grad, centred = _grad_of_sum(grad_output, maps, place, terms, bias, KIND)
        for branch in tl.static_range(len(maps)):
            if grads[branch].input is not None:
                own = grad
                if norms[branch].mean is None:
                    own -= (grad_bias * per_value)[None, :] + centred[branch] * projections[branch][None, :]
                store(grads[branch].input, place, own * terms[branch].scale[None, :])
