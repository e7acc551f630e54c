"""activation(Σ BatchNorm(branch)) + skip, on tiles of pixels × channels.

Forward reads the branches once for their statistics, if it needs them, and once for the result. Backward reads them
once for the two sums that BatchNorm's gradient needs, which are also the gradients of its bias and weight, and once for
the maps' gradients. It recomputes the activation's input, so nothing is saved but the branches themselves.

A kernel takes a tuple with one norm for each branch: its weight, bias, mean, variance and eps.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATION_CODES

from .activation import activate, slope
from .statistics import batch_statistics, sum_parts
from .tiles import WARPS, load, load_row, locate, program_share, store, tile_maps


@triton.jit
def _saved_terms(maps, norms, statistics, channel, CHANNELS: tl.constexpr):
    """Each branch's mean, 1/σ and scale, and the sum of the biases."""
    means, inverses, scales = (), (), ()
    bias = tl.zeros(channel.shape, tl.float32)
    for index in tl.static_range(len(maps)):
        variance = load_row(statistics + (2 * index + 1) * CHANNELS, channel, CHANNELS)
        inverse = tl.rsqrt(variance + norms[index][4])
        means += (load_row(statistics + 2 * index * CHANNELS, channel, CHANNELS),)  # type: ignore[assignment]
        inverses += (inverse,)  # type: ignore[assignment]
        scales += (inverse * load_row(norms[index][0], channel, CHANNELS),)  # type: ignore[assignment]
        bias += load_row(norms[index][1], channel, CHANNELS)
    return means, inverses, scales, bias


@triton.jit
def _norm_act_forward(result, skip, maps, norms, statistics, extent, TILE: tl.constexpr, KIND: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, extent, TILE)
    total = tl.zeros(place[3].shape, tl.float32)
    for index in tl.static_range(len(maps)):
        rows = statistics + 2 * index * TILE[0]
        if norms[index][2] is None:
            mean, variance = load_row(rows, channel, TILE[0]), load_row(rows + TILE[0], channel, TILE[0])
        else:
            mean, variance = load_row(norms[index][2], channel, TILE[0]), load_row(norms[index][3], channel, TILE[0])
            if tile == 0:
                tl.store(rows + channel, mean, channel < TILE[0])
                tl.store(rows + TILE[0] + channel, variance, channel < TILE[0])
        scale = tl.rsqrt(variance + norms[index][4]) * load_row(norms[index][0], channel, TILE[0])
        bias = load_row(norms[index][1], channel, TILE[0])
        total += (load(maps[index], place) - mean[None, :]) * scale[None, :] + bias[None, :]
    total = activate(total, KIND)
    if skip is not None:
        total += load(skip, place)
    store(result, place, total)


@triton.jit
def _inner_gradient(grad, maps, place, means, scales, bias, KIND: tl.constexpr):
    """The gradient at the activation's input, and each branch less its mean."""
    centred = ()
    total = tl.broadcast_to(bias[None, :], place[3].shape)
    for index in tl.static_range(len(maps)):
        centred += (load(maps[index], place) - means[index][None, :],)  # type: ignore[assignment]
        total += centred[index] * scales[index][None, :]
    return tl.where(place[3], load(grad, place) * slope(total, KIND), 0.0), centred


@triton.jit
def _norm_act_sums(grad, maps, norms, statistics, partials, extent, TILE: tl.constexpr, KIND: tl.constexpr):
    part, parts, channel = program_share(TILE)
    means, inverses, scales, bias = _saved_terms(maps, norms, statistics, channel, TILE[0])
    plain = tl.zeros(locate(part, channel, extent, TILE)[3].shape, tl.float32)
    first, second, third = plain, plain, plain
    tile = part
    while tile < extent[2]:
        inner, centred = _inner_gradient(grad, maps, locate(tile, channel, extent, TILE), means, scales, bias, KIND)
        plain += inner
        first += inner * centred[0]
        if len(maps) > 1:
            second += inner * centred[1]
        if len(maps) > 2:
            third += inner * centred[2]
        tile += parts
    weighted = (first, second, third)
    grad_bias = tl.sum(plain, 0)
    for index in tl.static_range(len(maps)):
        rows = partials + (part.to(tl.int64) * len(maps) + index) * 2 * TILE[0] + channel
        tl.store(rows, tl.sum(weighted[index], 0) * inverses[index], channel < TILE[0])
        tl.store(rows + TILE[0], grad_bias, channel < TILE[0])


@triton.jit
def _norm_act_backward(
    grad, maps, norms, statistics, sums, grads, per_value, extent, TILE: tl.constexpr, KIND: tl.constexpr
):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, extent, TILE)
    means, inverses, scales, bias = _saved_terms(maps, norms, statistics, channel, TILE[0])
    inner, centred = _inner_gradient(grad, maps, place, means, scales, bias, KIND)
    for index in tl.static_range(len(maps)):
        if grads[index] is not None:
            passed = inner
            if norms[index][2] is None:
                tilt = load_row(sums + 2 * index * TILE[0], channel, TILE[0]) * inverses[index] * per_value
                level = load_row(sums + (2 * index + 1) * TILE[0], channel, TILE[0]) * per_value
                passed -= level[None, :] + centred[index] * tilt[None, :]
            store(grads[index], place, passed * scales[index][None, :])


def _norms(tensors: Sequence[Any], eps: Sequence[float]) -> tuple[tuple[Any, ...], ...]:
    return tuple(
        (*[t if t is None else t.contiguous() for t in tensors[5 * index + 1 : 5 * index + 5]], float(value))
        for index, value in enumerate(eps)
    )


def forward(*tensors: Any, eps: Sequence[float], activation: str) -> list[Tensor]:
    maps, first = tensors[:-1:5], tensors[0]
    if any(mean is None for mean in tensors[3::5]):
        statistics = batch_statistics(maps)
    else:
        statistics = first.new_empty((len(maps), 2, first.shape[1]), dtype=torch.float32)
    result = empty_map(first, *first.shape)
    tiling, views = tile_maps((result, tensors[-1], *maps), 4096)
    _norm_act_forward[tiling.grid](
        *views[:2],
        tuple(views[2:]),
        _norms(tensors, eps),
        statistics,
        tiling.extent,
        tiling.tile,
        ACTIVATION_CODES[activation],
        num_warps=WARPS,
    )
    return [result, statistics]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], *tensors: Any, eps: Sequence[float], activation: str
) -> list[Tensor | None]:
    maps, count, channels = tensors[:-1:5], len(eps), grad.shape[1]
    map_grads = [empty_map(x, *x.shape) if need else None for x, need in zip(maps, needs[:-1:5], strict=True)]
    tiling, views = tile_maps((*maps, grad, *map_grads))
    inputs = views[count], tuple(views[:count]), _norms(tensors, eps), extras[0].contiguous()
    settings = tiling.extent, tiling.tile, ACTIVATION_CODES[activation]
    grads: list[Tensor | None] = [None] * len(tensors)
    sums = None
    if any(needs[1::5]) or any(needs[2::5]) or any(mean is None for mean in tensors[3::5]):
        partials = grad.new_empty((tiling.parts, 2 * count, channels), dtype=torch.float32)
        _norm_act_sums[tiling.reduction_grid](*inputs, partials, *settings, num_warps=WARPS)
        sums = sum_parts(partials)
        rows = sums.unbind()
        grads[1::5], grads[2::5] = rows[::2], rows[1::2]
    if any(needs[:-1:5]):
        outputs = tuple(views[count + 1 :])
        _norm_act_backward[tiling.grid](*inputs, sums, outputs, channels / grad.numel(), *settings, num_warps=WARPS)
    grads[::5] = *map_grads, grad
    return [g if need else None for g, need in zip(grads, needs, strict=True)]
