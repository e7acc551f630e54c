"""Moves values between a map and the places of its 2×2 windows' maxima. A program takes a tile of windows."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.pool import pooled_size

from .launch import cdiv
from .pixels import place_of, read, sized_jit, tiles_over, write


@triton.jit
def _winner(input, PITCH: tl.constexpr, image, y, x, channel, height, width, TILE: tl.constexpr):
    """Which corner holds the maximum: the first NaN, or else the first of the greatest."""
    best = read(input, PITCH, image, 2 * y, 2 * x, channel, height, width, TILE)
    winner = tl.zeros(best.shape, tl.int32)
    for k in tl.static_range(1, 4):
        value = read(input, PITCH, image, 2 * y + k // 2, 2 * x + k % 2, channel, height, width, TILE, -float("inf"))
        wins = ((value > best) | (value != value)) & (best == best)
        best, winner = tl.where(wins, value, best), tl.where(wins, k, winner)
    return winner


@sized_jit
def _read_at_maxima(
    input, PITCH: tl.constexpr, source, SOURCE_PITCH: tl.constexpr, result, height, width, TILE: tl.constexpr
):
    rows, columns = tl.maximum(height // 2, 1), tl.maximum(width // 2, 1)
    image, y, x, channel = place_of(tl.program_id(0), rows, columns, TILE)
    winner = _winner(input, PITCH, image, y, x, channel, height, width, TILE)
    chosen = tl.zeros(winner.shape, tl.float32)
    for k in tl.static_range(4):
        value = read(source, SOURCE_PITCH, image, 2 * y + k // 2, 2 * x + k % 2, channel, height, width, TILE)
        chosen = tl.where(winner == k, value, chosen)
    write(result, image, y, x, channel, rows, columns, TILE, chosen)


@sized_jit
def _add_at_maxima(
    input,
    PITCH: tl.constexpr,
    values,
    VALUES_PITCH: tl.constexpr,
    result,
    height,
    width,
    TILE: tl.constexpr,
    ONTO_INPUT: tl.constexpr,
):
    """The windows here also cover an odd last row or column, where there is no value to add."""
    image, y, x, channel = place_of(tl.program_id(0), (height + 1) // 2, (width + 1) // 2, TILE)
    winner = _winner(input, PITCH, image, y, x, channel, height, width, TILE)
    rows, columns = tl.maximum(height // 2, 1), tl.maximum(width // 2, 1)
    value = read(values, VALUES_PITCH, image, y, x, channel, rows, columns, TILE)
    for k in tl.static_range(4):
        total = tl.where(winner == k, value, 0.0)
        if ONTO_INPUT:
            total += read(input, PITCH, image, 2 * y + k // 2, 2 * x + k % 2, channel, height, width, TILE)
        write(result, image, 2 * y + k // 2, 2 * x + k % 2, channel, height, width, TILE, total)


def read_at_maxima(x: Tensor, source: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    rows, columns = pooled_size(height), pooled_size(width)
    result = empty_pixels(source, n, channels, rows, columns)
    grid, tile = tiles_over(n, channels, rows * columns)
    _read_at_maxima[grid](*pitched(x), *pitched(source), result, height, width, tile)
    return result


def add_at_maxima(x: Tensor, values: Tensor, onto_input: bool) -> Tensor:
    n, channels, height, width = x.shape
    result = empty_pixels(x, *x.shape)
    grid, tile = tiles_over(n, channels, cdiv(height, 2) * cdiv(width, 2))
    _add_at_maxima[grid](*pitched(x), *pitched(values), result, height, width, tile, onto_input)
    return result


def forward(x: Tensor) -> list[Tensor]:
    x = pitched(x)[0]
    return [read_at_maxima(x, x)]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor | None]:
    return [add_at_maxima(x, grad, False)]
