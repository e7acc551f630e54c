"""Moves values between a map and the places of its 2×2 windows' maxima. A program takes a tile of windows.

A window's `winner` is the corner that holds its maximum, as 2·row + column.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels
from steelblocks.ops.lwga.pool import pooled_size

from ..launch import cdiv, kernel
from ..neighbours import dense, load_near, spot_at, store_near
from ..shapes import require_shape
from ..tiles import flat_view, load, site_of, store, tiling_over

_LOWEST = tl.constexpr(-float("inf"))


@triton.jit
def pooled_side(size):
    return tl.maximum(size // 2, 1)


@triton.jit
def pooled_site(program, height, width, TILE: tl.constexpr):
    return site_of(program, pooled_side(height), pooled_side(width), TILE)


@triton.jit
def covering_site(program, height, width, TILE: tl.constexpr):
    """Its windows also cover an odd last row or column, which has no pooled pixel."""
    return site_of(program, (height + 1) // 2, (width + 1) // 2, TILE)


@triton.jit
def pooled_spot(site, height, width, channel, CHANNELS: tl.constexpr):
    """The site's spot in the pooled maps of a height × width input."""
    return spot_at(site, site.y, site.x, pooled_side(height), pooled_side(width), channel, CHANNELS)


@triton.jit
def windows_at(site, height, width, CHANNELS: tl.constexpr):
    """The spot of the windows' first corners."""
    return spot_at(site, 2 * site.y, 2 * site.x, height, width, site.channel, CHANNELS)


@triton.jit
def load_corners(view, windows, outside: tl.constexpr = 0.0):
    corners = ()
    for k in tl.static_range(4):
        corners += (load_near(view, windows, k // 2, k % 2, outside),)
    return corners


@triton.jit
def find_maxima(input, windows):
    """The maxima and the winners: the first NaN, or else the first of the greatest."""
    corners = load_corners(input, windows, _LOWEST)
    best, winner = corners[0], tl.zeros(corners[0].shape, tl.int32)
    for k in tl.static_range(1, 4):
        wins = ~(corners[k] <= best) & (best == best)
        best, winner = tl.where(wins, corners[k], best), tl.where(wins, k, winner)
    return best, winner


@triton.jit
def load_at_winners(view, windows, winner):
    corners = load_corners(view, windows)
    chosen = corners[0]
    for k in tl.static_range(1, 4):
        chosen = tl.where(winner == k, corners[k], chosen)
    return chosen


@triton.jit
def store_at_winners(result, windows, winner, values, base):
    """Writes all four corners: `values` at the winners and zeros elsewhere, plus `base` unless it is None."""
    if base is not None:
        corners = load_corners(base, windows)
    for k in tl.static_range(4):
        total = tl.where(winner == k, values, 0.0)
        if base is not None:
            total += corners[k]
        store_near(result, windows, k // 2, k % 2, total)


@kernel
def _read_at_maxima(input, source, result, height: tl.int32, width: tl.int32, TILE: tl.constexpr):
    """A `source` of None is the input."""
    CHANNELS: tl.constexpr = TILE.map_channels
    site = pooled_site(tl.program_id(0), height, width, TILE)
    windows = windows_at(site, height, width, CHANNELS)
    values, winner = find_maxima(input, windows)
    if source is not None:
        values = load_at_winners(source, windows, winner)
    store(dense(result, CHANNELS), pooled_spot(site, height, width, site.channel, CHANNELS).place, values)


@kernel
def _add_at_maxima(
    input, values, result, height: tl.int32, width: tl.int32, TILE: tl.constexpr, ONTO_INPUT: tl.constexpr
):
    CHANNELS: tl.constexpr = TILE.map_channels
    site = covering_site(tl.program_id(0), height, width, TILE)
    windows = windows_at(site, height, width, CHANNELS)
    added = load(values, pooled_spot(site, height, width, site.channel, CHANNELS).place)
    winner = find_maxima(input, windows)[1]
    store_at_winners(dense(result, CHANNELS), windows, winner, added, input if ONTO_INPUT else None)


def read_at_maxima(x: Tensor, source: Tensor | None) -> Tensor:
    n, channels, height, width = x.shape
    rows, columns = pooled_size(height), pooled_size(width)
    result = empty_pixels(x if source is None else source, n, channels, rows, columns)
    tiling, view = tiling_over(n, channels, rows * columns), None if source is None else flat_view(source)
    _read_at_maxima[tiling.grid](flat_view(x), view, result, height, width, tiling.tile)
    return result


def add_at_maxima(x: Tensor, values: Tensor, onto_input: bool) -> Tensor:
    n, channels, height, width = x.shape
    require_shape("the pooled map", (n, channels, pooled_size(height), pooled_size(width)), values)
    result, tiling = empty_pixels(x, *x.shape), tiling_over(n, channels, cdiv(height, 2) * cdiv(width, 2))
    _add_at_maxima[tiling.grid](flat_view(x), flat_view(values), result, height, width, tiling.tile, onto_input)
    return result


def forward(x: Tensor) -> list[Tensor]:
    return [read_at_maxima(x, None)]


def backward(grad_output: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor | None]:
    return [add_at_maxima(x, grad_output, False)]
