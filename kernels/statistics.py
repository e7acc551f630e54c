"""BatchNorm's statistics and other sums over a batch: accurate far from zero, and the same on every run.

Each program of a kernel reduces its part of the pixels and writes a row of partial results; a second launch merges
the rows in a fixed order. Statistics travel as moments: a count, a mean, and the sum of squared distances from that
mean. A kernel that computes the values itself calls `add_tile` on each tile and then `store_moments`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv
from .tiles import WARPS, load, locate, program_share, tile_maps


@triton.jit
def add_tile(count, mean, squares, values, valid):
    """Moments with a pixels × channels tile added, of which the pixels in `valid` count.

    `count` is an fp32 scalar, and `mean` and `squares` are fp32 vectors. All start at zero.
    """
    added = tl.sum(valid.to(tl.float32), 0)
    centre = tl.sum(tl.where(valid[:, None], values, 0.0), 0) / tl.maximum(added, 1.0)
    distance = tl.where(valid[:, None], values - centre[None, :], 0.0)
    error = tl.sum(distance, 0) / tl.maximum(added, 1.0)  # what rounding left in the centre
    share, step = added / tl.maximum(count + added, 1.0), centre - mean + error
    squares += tl.sum(distance * distance, 0) - error * error * added
    return count + added, mean + step * share, squares + step * (step * count * share)


@triton.jit
def store_moments(moments, part, channel, channels, count, mean, squares):
    """Writes row `part` of an `empty_moments` buffer, for those of `channel` that are below `channels`."""
    row = moments + tl.cast(part, tl.int64) * 3 * channels + channel
    tl.store(row, count, channel < channels)
    tl.store(row + channels, mean, channel < channels)
    tl.store(row + 2 * channels, squares, channel < channels)


def empty_moments(like: Tensor, parts: int, channels: int) -> Tensor:
    return like.new_empty((parts, 3, channels), dtype=torch.float32)


@triton.jit
def _merge_moments(moments, statistics, parts, CHANNELS: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    moments += tl.program_id(1).to(tl.int64) * parts * 3 * CHANNELS
    origin = tl.load(moments + CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float64)
    count = tl.zeros((PARTS, BLOCK), tl.float64)
    first, second = count, count
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)
        row = moments + part[:, None].to(tl.int64) * (3 * CHANNELS) + channel[None, :]
        inside = (part < parts)[:, None] & (channel < CHANNELS)[None, :]
        weight = tl.load(row, inside, 0.0).to(tl.float64)
        step = tl.load(row + CHANNELS, inside, 0.0).to(tl.float64) - origin[None, :]
        count += weight
        first += weight * step
        second += weight * step * step + tl.load(row + 2 * CHANNELS, inside, 0.0).to(tl.float64)
        start += PARTS
    total = tl.sum(count, 0)
    drift = tl.sum(first, 0) / total
    variance = tl.sum(second, 0) / total - drift * drift
    statistics += tl.program_id(1) * 2 * CHANNELS + channel
    tl.store(statistics, origin + drift, channel < CHANNELS)
    tl.store(statistics + CHANNELS, tl.where(variance < 0, 0.0, variance), channel < CHANNELS)


def merge_moments(moments: Tensor) -> Tensor:
    """The 2×C mean and biased variance, from parts×3×C moments. A leading dimension of sets is kept."""
    *sets, parts, _, channels = moments.shape
    statistics = moments.new_empty((*sets, 2, channels))
    grid = cdiv(channels, 4), sets[0] if sets else 1
    _merge_moments[grid](moments, statistics, parts, channels, 256, 4, num_warps=8)
    return statistics


@triton.jit
def _part_moments(view, moments, extent, TILE: tl.constexpr):
    """Sums distances from the first tile's mean, so that threads need not talk to each other inside the loop."""
    part, parts, channel = program_share(TILE)
    place = locate(part, channel, extent, TILE)
    values = load(view, place)
    count = tl.minimum(extent[0] - (part % extent[1]).to(tl.int64) * TILE[1], TILE[1])
    origin = tl.sum(values, 0) / count.to(tl.float32)
    first = tl.where(place[3], values - origin[None, :], 0.0)
    second = first * first
    tile = part + parts
    while tile < extent[2]:
        place = locate(tile, channel, extent, TILE)
        distance = tl.where(place[3], load(view, place) - origin[None, :], 0.0)
        first += distance
        second += distance * distance
        count += tl.minimum(extent[0] - (tile % extent[1]).to(tl.int64) * TILE[1], TILE[1])
        tile += parts
    total = count.to(tl.float32)
    drift = tl.sum(first, 0) / total
    squares = tl.sum(second, 0) - drift * drift * total
    store_moments(moments, tl.program_id(1) * parts + part, channel, TILE[0], total, origin + drift, squares)


@triton.jit
def _map_moments(views, moments, extent, TILE: tl.constexpr):
    for index in tl.static_range(len(views)):
        if tl.program_id(1) == index:
            _part_moments(views[index], moments, extent, TILE)


def batch_statistics(maps: Sequence[Tensor]) -> Tensor:
    """The maps×2×C fp32 means and biased variances of some N×C×H×W maps of one shape, in two launches."""
    tiling, views = tile_maps(maps, 4096)
    moments = maps[0].new_empty((len(maps), tiling.parts, 3, tiling.tile[0]), dtype=torch.float32)
    _map_moments[(*tiling.reduction_grid, len(maps))](
        tuple(views), moments, tiling.extent, tiling.tile, num_warps=WARPS
    )
    return merge_moments(moments)


@triton.jit
def _sum_parts(partials, sums, parts, size, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((PARTS, BLOCK), tl.float32)
    start = 0
    while start < parts:
        part = start + tl.arange(0, PARTS)
        inside = (part < parts)[:, None] & (column < size)[None, :]
        total += tl.load(partials + part[:, None].to(tl.int64) * size + column[None, :], inside, 0.0)
        start += PARTS
    tl.store(sums + column, tl.sum(total, 0), column < size)


def sum_parts(partials: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The sum of a contiguous fp32 tensor over its first dimension, rounded to `dtype`."""
    parts = partials.shape[0]
    sums = partials.new_empty(partials.shape[1:], dtype=dtype)
    rows = 256 if parts > 64 else 16
    _sum_parts[(cdiv(sums.numel(), 2048 // rows),)](partials, sums, parts, sums.numel(), rows, 2048 // rows)
    return sums
