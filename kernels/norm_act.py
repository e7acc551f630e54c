"""activation(Σ BatchNorm(branch)) + skip, in two launches each way.

Forward reads the branches once for their moments, if it needs them, and once for the result. Backward reads them once
for the sums that BatchNorm's gradient needs, and once for the maps' gradients. It recomputes the activation's input,
so nothing is saved but the branches themselves.

A detector makes these calls a hundred times a step, so all that follows from the tensors' kinds is worked out once.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc, index"

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.track import Running

from .activation import activate, derivative
from .batch_norm import find_statistics, norm_of, normalise, record_statistics, saved_terms, terms_of
from .launch import Launch, kernel, planned, processors
from .statistics import add_distances, merge_sums, start_distances, store_moments
from .tiles import View, has_even_rows, load, locate, program_share, store, tile_maps, tiles_in, zeros_over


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
def _norm_act_moments(maps, moments, images: tl.int32, pixels: tl.int64, TILE: tl.constexpr):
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
def _norm_act_forward(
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
def _norm_act_sums(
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
def _norm_act_backward(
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


class _Plan:
    """What both passes work out: the tiles, the grids, and the strides of a view of each map."""

    def __init__(self, maps: Sequence[Tensor | None], first: Tensor, branches: int, values_per_thread: int) -> None:
        # Few, large programs keep the rows of partial results few. Several branches need more registers than they have.
        self.warps = 16 if branches == 1 else 8
        self.tiling, views = tile_maps(maps, 32 * self.warps * values_per_thread, widest=32)
        self.strides = [view and view[1:] for view in views]
        self.layout = first.shape, empty_map(first, *first.shape).stride()
        # A multiprocessor holds 16 warps of the kernels that use the most registers.
        self.programs = processors(first.device) * 16 // self.warps
        self.rows = self.tiling.parts(self.programs)
        self.grid = (self.rows * self.tiling.tile.channel_blocks,)

    def views(self, maps: Sequence[Tensor | None]) -> list[View | None]:
        return [None if x is None else View(x, *strides) for x, strides in zip(maps, self.strides, strict=True)]


class _Forward(_Plan):
    def __init__(self, tensors: Sequence[Any], activation: str) -> None:
        maps, first = tensors[:-1:5], tensors[0]
        super().__init__((empty_map(first, *first.shape), tensors[-1], *maps), first, len(maps), 16)
        sizes, channels = self.tiling.sizes, first.shape[1]
        self.uses_batch = any(mean is None for mean in tensors[3::5])
        self.moments_shape, self.statistics_shape = (len(maps), self.rows, 3, channels), (len(maps), 2, channels)
        self.moments = Launch(_norm_act_moments, (*self.grid, len(maps)), *sizes, num_warps=self.warps)
        kind = ACTIVATION_CODES[activation]
        grid = (self.tiling.parts(2 * self.programs) * self.tiling.tile.channel_blocks,)
        self.forward = Launch(_norm_act_forward, grid, self.rows, *sizes, kind, num_warps=self.warps)


class _Backward(_Plan):
    def __init__(self, grad_output: Tensor, needs: Sequence[bool], tensors: Sequence[Any], activation: str) -> None:
        maps, first = tensors[:-1:5], tensors[0]
        grads = [empty_map(first, *first.shape) if need else None for need in needs[:-1:5]]
        super().__init__((*maps, grad_output, *grads), first, len(maps), 16 if len(maps) == 1 else 8)
        sizes, channels, kind = self.tiling.sizes, first.shape[1], ACTIVATION_CODES[activation]
        self.needs_sums = any(needs[1::5]) or any(needs[2::5]) or any(mean is None for mean in tensors[3::5])
        self.partials_shape = self.rows, 1 + len(maps), channels
        self.sums = Launch(_norm_act_sums, self.grid, *sizes, kind, num_warps=self.warps)
        grid = self.grid if any(needs[:-1:5]) else (self.tiling.tile.channel_blocks,)
        per_value = channels / first.numel()
        self.backward = Launch(_norm_act_backward, grid, self.rows, per_value, *sizes, kind, num_warps=self.warps)


def _readable(x: Any) -> Any:
    return x if x is None or x.dim() != 4 or has_even_rows(x) else x.contiguous()


def _plan_forward(tensors: Sequence[Any], activation: str) -> _Forward | bool:
    return all(_readable(x) is x for x in tensors) and _Forward(tensors, activation)


def _plan_backward(
    grad_output: Tensor, needs: Sequence[bool], tensors: Sequence[Any], activation: str
) -> _Backward | bool:
    return all(_readable(x) is x for x in (grad_output, *tensors)) and _Backward(
        grad_output, needs, tensors, activation
    )


def forward(
    *tensors: Any, eps: Sequence[float], activation: str, running: Sequence[Running | None] = (None,) * 3
) -> list[Tensor]:
    first = tensors[0]
    norms = tuple([norm_of(*tensors[5 * i + 1 : 5 * i + 5], value, running[i]) for i, value in enumerate(eps)])
    described = [*tensors, *[x for buffers in running for x in (buffers[:3] if buffers else (None,))]]
    plan: Any = planned(_plan_forward, described, (first.shape, first.device, activation), tensors, activation)
    if not plan:
        return forward(*map(_readable, tensors), eps=eps, activation=activation, running=running)
    result = first.new_empty_strided(*plan.layout)
    moments = statistics = first.new_empty(plan.statistics_shape, dtype=torch.float32)
    output, skip, *maps = plan.views((result, tensors[-1], *tensors[:-1:5]))
    if plan.uses_batch:
        moments = statistics.new_empty(plan.moments_shape)
        plan.moments(tuple(maps), moments)
    plan.forward(output, skip, tuple(maps), norms, moments, statistics)
    return [result, statistics]


def backward(
    grad_output: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    *tensors: Any,
    eps: Sequence[float],
    activation: str,
) -> list[Tensor | None]:
    first, statistics, count = tensors[0], extras[0], len(eps)
    settings = first.shape, first.device, activation, *needs
    plan: Any = planned(
        _plan_backward, (grad_output, statistics, *tensors), settings, grad_output, needs, tensors, activation
    )
    if not plan:
        return backward(_readable(grad_output), extras, needs, *map(_readable, tensors), eps=eps, activation=activation)
    results: list[Any] = []
    for start in range(0, 5 * count, 5):
        input, weight, bias = tensors[start : start + 3]
        results += (
            input.new_empty_strided(*plan.layout) if needs[start] else None,
            torch.empty_like(weight) if needs[start + 1] else None,
            torch.empty_like(bias) if needs[start + 2] else None,
            None,
            None,
        )
    views = plan.views((*tensors[:-1:5], grad_output, *results[::5]))
    norms = tuple([norm_of(*tensors[5 * i + 1 : 5 * i + 5], value) for i, value in enumerate(eps)])
    inputs, partials = (views[count], tuple(views[:count]), norms, statistics), None
    if plan.needs_sums:
        partials = statistics.new_empty(plan.partials_shape)
        plan.sums(*inputs, partials)
    if any(needs[:-1]):
        plan.backward(*inputs, partials, tuple(map(Grads, views[count + 1 :], results[1::5], results[2::5])))
    return [*results, grad_output]
