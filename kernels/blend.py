"""Blends two maps by gates from a 7×7 convolution of their channel mean and maximum: two launches each way.

A program takes all the channels of a few pixels. The convolution gathers a pixels × taps tile from a plane.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched

from .activation import sigmoid
from .launch import block_size
from .pixels import place_of, read, sized_jit, tiles_over, write, zeros_over
from .statistics import sum_parts


@triton.jit
def _plane(planes, index, y, x, height, width):
    return planes + index * height * width + (y * width + x)


@triton.jit
def _around(planes, index, y, x, height, width, DIRECTION: tl.constexpr):
    """Each pixel's 49 taps in a row of 64. A direction of -1 mirrors them."""
    tap = tl.arange(0, 64)[None, :]
    row, column = y[:, None] + DIRECTION * (tap // 7 - 3), x[:, None] + DIRECTION * (tap % 7 - 3)
    inside = (tap < 49) & (y < height)[:, None] & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return tl.load(_plane(planes, index, row, column, height, width), inside, 0.0)


@triton.jit
def _taps(weight, output, input):
    tap = tl.arange(0, 64)
    return tl.load(weight + (2 * output + input) * 49 + tap, tap < 49, 0.0).to(tl.float32)[None, :]


@triton.jit
def _pair(near, far, PITCHES: tl.constexpr, height, width, TILE: tl.constexpr):
    """This program's place, and its tiles of both maps."""
    image, y, x, channel = place_of(tl.program_id(0), height, width, TILE)
    first = read(near, PITCHES[0], image, y, x, channel, height, width, TILE)
    return image, y, x, channel, (first, read(far, PITCHES[1], image, y, x, channel, height, width, TILE))


@sized_jit
def _summarise(near, far, PITCHES: tl.constexpr, saved, height, width, TILE: tl.constexpr):
    image, y, x, channel, maps = _pair(near, far, PITCHES, height, width, TILE)
    largest = tl.max(tl.where((channel < TILE[0])[None, :], tl.maximum(maps[0], maps[1]), -float("inf")), 1)
    tl.store(_plane(saved, 4 * image, y, x, height, width), tl.sum(maps[0] + maps[1], 1) * (0.5 / TILE[0]), y < height)
    tl.store(_plane(saved, 4 * image + 1, y, x, height, width), largest, y < height)


@sized_jit
def _blend_forward(near, far, PITCHES: tl.constexpr, weight, bias, saved, result, height, width, TILE: tl.constexpr):
    image, y, x, channel, maps = _pair(near, far, PITCHES, height, width, TILE)
    means = _around(saved, 4 * image, y, x, height, width, 1)
    maxima = _around(saved, 4 * image + 1, y, x, height, width, 1)
    total = tl.zeros_like(maps[0])
    for m in tl.static_range(2):
        logits = tl.sum(means * _taps(weight, m, 0) + maxima * _taps(weight, m, 1), 1)
        gate = sigmoid(logits + tl.load(bias + m).to(tl.float32))
        tl.store(_plane(saved, 4 * image + 2 + m, y, x, height, width), gate, y < height)
        total += gate[:, None] * maps[m]
    write(result, image, y, x, channel, height, width, TILE, total)


@sized_jit
def _logit_grads(near, far, PITCHES: tl.constexpr, grad, saved, logit_grads, height, width, TILE: tl.constexpr):
    image, y, x, channel, maps = _pair(near, far, PITCHES, height, width, TILE)
    above = read(grad, PITCHES[2], image, y, x, channel, height, width, TILE)
    for m in tl.static_range(2):
        gate = tl.load(_plane(saved, 4 * image + 2 + m, y, x, height, width), y < height, 0.0)
        value = tl.sum(above * maps[m], 1) * gate * (1.0 - gate)
        tl.store(_plane(logit_grads, 2 * image + m, y, x, height, width), value, y < height)


@sized_jit
def _blend_backward(
    near,
    far,
    PITCHES: tl.constexpr,
    grad,
    saved,
    logit_grads,
    weight,
    grads,
    partials,
    height,
    width,
    TILE: tl.constexpr,
):
    """Each program writes a row of partial sums: 196 for the weight and 2 for the bias."""
    image, y, x, channel, maps = _pair(near, far, PITCHES, height, width, TILE)
    planes = ()
    for index in tl.static_range(4):
        planes += (tl.load(_plane(saved, 4 * image + index, y, x, height, width), y < height, 0.0)[:, None],)
    tap, row = tl.arange(0, 64), partials + tl.program_id(0).to(tl.int64) * 198
    to_mean, to_maximum = zeros_over(y, tap), zeros_over(y, tap)
    for m in tl.static_range(2):
        around = _around(logit_grads, 2 * image + m, y, x, height, width, -1)
        to_mean += around * _taps(weight, m, 0)
        to_maximum += around * _taps(weight, m, 1)
        for index in tl.static_range(2):
            tl.store(row + (2 * m + index) * 49 + tap, tl.sum(around * planes[index], 0), tap < 49)
        centre = tl.load(_plane(logit_grads, 2 * image + m, y, x, height, width), y < height, 0.0)
        tl.store(row + 196 + m, tl.sum(centre, 0))
    number = tl.where(channel < TILE[0], channel, 2 * TILE[0])[None, :]
    holders = tl.where(maps[0] == planes[1], number, tl.where(maps[1] == planes[1], number + TILE[0], 2 * TILE[0]))
    first = tl.min(holders, 1)[:, None]
    grad_mean, grad_maximum = tl.sum(to_mean, 1)[:, None] * (0.5 / TILE[0]), tl.sum(to_maximum, 1)[:, None]
    above = read(grad, PITCHES[2], image, y, x, channel, height, width, TILE)
    for m in tl.static_range(2):
        total = above * planes[2 + m] + grad_mean + tl.where(number + m * TILE[0] == first, grad_maximum, 0.0)
        write(grads[m], image, y, x, channel, height, width, TILE, total)


def _tiles(x: Tensor) -> tuple[tuple[int], tuple[int, int, int]]:
    n, channels, height, width = x.shape
    block = block_size(channels)
    return tiles_over(n, channels, height * width, min(32 * block, 2048), block)


def forward(near: Tensor, far: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    n, _, height, width = near.shape
    maps, pitches = zip(pitched(near), pitched(far), strict=True)
    result, saved = empty_pixels(near, *near.shape), near.new_empty((n, 4, height, width), dtype=torch.float32)
    grid, tile = _tiles(near)
    _summarise[grid](*maps, pitches, saved, height, width, tile)
    _blend_forward[grid](*maps, pitches, weight.contiguous(), bias.contiguous(), saved, result, height, width, tile)
    return [result, saved]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    near: Tensor,
    far: Tensor,
    weight: Tensor,
    bias: Tensor,
) -> list[Tensor | None]:
    n, _, height, width = near.shape
    maps, pitches = zip(pitched(near), pitched(far), pitched(grad), strict=True)
    saved, (grid, tile) = extras[0].contiguous(), _tiles(near)
    shared = *maps[:2], pitches, maps[2], saved, saved.new_empty((n, 2, height, width))
    grads, partials = (empty_pixels(near, *near.shape), empty_pixels(far, *far.shape)), saved.new_empty((grid[0], 198))
    _logit_grads[grid](*shared, height, width, tile)
    _blend_backward[grid](*shared, weight.contiguous(), grads, partials, height, width, tile)
    sums = sum_parts(partials, weight.dtype)
    return [*grads, sums[:-2].view(weight.shape), sums[-2:]]
