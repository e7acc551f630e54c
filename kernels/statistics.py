"""Sums and moments over a batch: accurate far from zero, the same on every run, and all in fp32.

Each program of one kernel reduces its part of the pixels, and writes a row of partial results. Each program of the
next kernel merges the rows, for its own channels and in a fixed order, so that the merging needs no launch and no
atomics. Every such program reads every row: keep the parts few, and the blocks of channels narrow.

Moments are a count, a mean, and the sum of squared distances from that mean.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel
from .tiles import load_row


class Distances(NamedTuple):
    """Tiles that sum distances from `origin`, and their squares, so that threads need not talk inside a loop."""

    origin: Any
    count: Any
    first: Any
    second: Any


class Statistics(NamedTuple):
    mean: Any
    variance: Any  # biased
    count: Any


@triton.jit
def start_distances(values, valid, AXIS: tl.constexpr = 0):
    """Empty sums about the mean of a tile, whose pixels lie along `AXIS`. Those in `valid` count, and are not added."""
    valid = tl.expand_dims(valid, 1 - AXIS)
    count = valid.to(tl.float32)
    origin = tl.sum(tl.where(valid, values, 0.0), AXIS, keep_dims=True) / tl.sum(count, AXIS, keep_dims=True)
    return Distances(origin, tl.zeros_like(count), tl.zeros_like(values), tl.zeros_like(values))


@triton.jit
def add_distances(sums, values, valid, AXIS: tl.constexpr = 0):
    valid = tl.expand_dims(valid, 1 - AXIS)
    distance = tl.where(valid, values - sums.origin, 0.0)
    count = sums.count + valid.to(tl.float32)
    return Distances(sums.origin, count, sums.first + distance, sums.second + distance * distance)


@triton.jit
def store_moments(moments, part, channel, CHANNELS: tl.constexpr, sums, AXIS: tl.constexpr = 0):
    """Writes row `part` of an `empty_moments` buffer."""
    count = tl.sum(sums.count, AXIS, keep_dims=True)
    drift = tl.sum(sums.first, AXIS, keep_dims=True) / count
    channel = tl.expand_dims(channel, AXIS)
    row, exists = moments + tl.cast(part, tl.int64) * (3 * CHANNELS) + channel, channel < CHANNELS
    tl.store(row, count, exists)
    tl.store(row + CHANNELS, sums.origin + drift, exists)
    tl.store(row + 2 * CHANNELS, tl.sum(sums.second, AXIS, keep_dims=True) - drift * drift * count, exists)


def empty_moments(like: Tensor, parts: int, channels: int) -> Tensor:
    return like.new_empty((parts, 3, channels), dtype=torch.float32)


@triton.jit
def merge_moments(moments, parts, channel, CHANNELS: tl.constexpr, STEP: tl.constexpr = 4096):
    """The statistics of some channels, from all the rows of an `empty_moments` buffer, `STEP` values at a time."""
    lane = tl.arange(0, STEP // channel.shape[0])
    origin = load_row(moments + CHANNELS, channel, CHANNELS)
    count, first, second = 0.0, tl.zeros_like(origin), tl.zeros_like(origin)
    for start in tl.range(0, parts, lane.shape[0], num_stages=1):
        row, valid = moments + (start + lane).to(tl.int64) * (3 * CHANNELS), start + lane < parts
        at, mask = row[:, None] + channel[None, :], valid[:, None] & (channel < CHANNELS)[None, :]
        weight = tl.load(row, valid, 0.0)  # every channel has the same count
        distance = tl.load(at + CHANNELS, mask, 0.0) - origin[None, :]
        weighted = weight[:, None] * distance
        count += tl.sum(weight, 0)
        first += tl.sum(weighted, 0)
        second += tl.sum(weighted * distance + tl.load(at + 2 * CHANNELS, mask, 0.0), 0)
    drift = first / count
    variance = second / count - drift * drift
    return Statistics(origin + drift, tl.where(variance < 0, 0.0, variance), count)


@triton.jit
def merge_sums(partials, parts, pitch, column, columns, STEP: tl.constexpr = 4096):
    """Those of `column` below `columns`, summed over `parts` rows that lie `pitch` apart, `STEP` values at a time."""
    lane = tl.arange(0, STEP // column.shape[0])
    total = tl.zeros(column.shape, tl.float32)
    for start in tl.range(0, parts, lane.shape[0], num_stages=1):
        mask = (start + lane < parts)[:, None] & (column < columns)[None, :]
        total += tl.sum(
            tl.load(partials + (start + lane).to(tl.int64)[:, None] * pitch + column[None, :], mask, 0.0), 0
        )
    return total


@kernel
def _finish_moments(moments, statistics, parts: tl.int32, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    merged = merge_moments(moments, parts, channel, CHANNELS)
    tl.store(statistics + channel, merged.mean, channel < CHANNELS)
    tl.store(statistics + CHANNELS + channel, merged.variance, channel < CHANNELS)


def finish_moments(moments: Tensor) -> Tensor:
    """The 2×C mean and biased variance in a launch of their own, for programs that each need every channel."""
    parts, _, channels = moments.shape
    statistics = moments.new_empty((2, channels))
    _finish_moments[(cdiv(channels, 8),)](moments, statistics, parts, channels, 8)
    return statistics


@kernel
def _sum_parts(partials, targets, ends, parts: tl.int32, pitch, BLOCK: tl.constexpr):
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums, start = merge_sums(partials, parts, pitch, column, pitch), 0
    for index in tl.static_range(len(targets)):
        if targets[index] is not None:
            tl.store(targets[index] + (column - start), sums, (column >= start) & (column < ends[index]))
        start = ends[index]


def sum_parts_into(partials: Tensor, targets: Sequence[Tensor | int]) -> None:
    """Sums contiguous fp32 `partials` over its first dimension, in a launch of its own.

    Each target is dense, of any dtype, and gets the next columns in the order of its memory. A number skips that many.
    """
    ends = tuple(itertools.accumulate(x if isinstance(x, int) else x.numel() for x in targets))
    tensors = tuple(None if isinstance(x, int) else x for x in targets)
    block = 32 if ends[-1] < 1 << 15 else 256
    _sum_parts[(cdiv(ends[-1], block),)](partials, tensors, ends, partials.shape[0], ends[-1], block)


def sum_parts(partials: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    sums = partials.new_empty(partials.shape[1:], dtype=dtype)
    sum_parts_into(partials, [sums])
    return sums
