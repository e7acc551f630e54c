"""A depthwise convolution that keeps the map's size, its transpose, and its weights' gradients, as parts of kernels.

A thread works on a band: a few pixels of one column, a dilation apart. Their windows overlap, so each value that it
reads serves several products. The weights come as `taps`, an fp32 table of size² × channels, which neighbouring threads
read together. `READ(source, spot, dy, dx)` gives the values, with zeros outside the map; it is `load_near` for a view.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl

from .launch import cdiv
from .neighbours import load_near, spot_at
from .tiles import Tiling, load_row, site_of, tiles_in, tiling_over, zeros_over


class Stencil(NamedTuple):
    """A kernel's `STENCIL`, which is compiled in. Triton 3.6 unrolls a loop only over a constexpr field."""

    size: tl.constexpr
    dilation: tl.constexpr
    rows: tl.constexpr  # in a band


def stencil_of(size: int, dilation: int = 1, rows: int = 7) -> Stencil:
    return Stencil(*map(tl.constexpr, (size, dilation, rows)))


def band_tiling(images: int, channels: int, height: int, width: int, stencil: Stencil) -> Tiling:
    """For four warps, with two channels in a thread."""
    bands = cdiv(height, stencil.dilation.value * stencil.rows.value) * stencil.dilation.value
    return tiling_over(images, channels, bands * width, 256, 32)


@triton.jit
def _bands(height, STENCIL: tl.constexpr):
    return tl.cdiv(height, STENCIL.dilation * STENCIL.rows) * STENCIL.dilation


@triton.jit
def band_tiles(images, height, width, STENCIL: tl.constexpr, TILE: tl.constexpr):
    return images * tiles_in(_bands(height, STENCIL) * width, TILE)


@triton.jit
def bands_of(tile, channel, height, width, STENCIL: tl.constexpr, TILE: tl.constexpr):
    """The spot of the first row of each band in a tile of `band_tiling`."""
    site = site_of(tile * TILE.channel_blocks, _bands(height, STENCIL), width, TILE)
    top = site.y // STENCIL.dilation * (STENCIL.dilation * STENCIL.rows) + site.y % STENCIL.dilation
    return spot_at(site, top, site.x, height, width, channel, TILE.map_channels)


@triton.jit
def _column(READ: tl.constexpr, source, spot, column, STENCIL: tl.constexpr):
    """What one column of the window meets, over all the rows of the bands."""
    values = ()
    for row in tl.static_range(STENCIL.rows + STENCIL.size - 1):
        dy, dx = row - STENCIL.size // 2, column - STENCIL.size // 2
        values += (READ(source, spot, dy * STENCIL.dilation, dx * STENCIL.dilation),)
    return values


@triton.jit
def correlate(
    READ: tl.constexpr, source, spot, taps, CHANNELS: tl.constexpr, STENCIL: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """A tile for each row of the bands."""
    totals = (zeros_over(spot.y, spot.place.channel),) * STENCIL.rows
    reach = tl.minimum((spot.width - 1) // STENCIL.dilation, STENCIL.size // 2)  # further columns meet only padding
    for column in range(-reach + STENCIL.size // 2, reach + STENCIL.size // 2 + 1):
        values = _column(READ, source, spot, column, STENCIL)
        for row in tl.static_range(STENCIL.size):
            tap = row * STENCIL.size + column
            if TRANSPOSED:
                tap = STENCIL.size * STENCIL.size - 1 - tap
            weight = load_row(taps + tap * CHANNELS, spot.place.channel, CHANNELS)[None, :]
            added = ()
            for output in tl.static_range(STENCIL.rows):
                added += (totals[output] + weight * values[output + row],)
            totals = added
    return totals


@triton.jit
def sum_tap_grads(
    READ: tl.constexpr,
    grad_output,
    input,
    targets,
    tap_stride,
    column,
    share,
    images,
    height,
    width,
    STENCIL: tl.constexpr,
    TILE: tl.constexpr,
):
    """Writes a part's sums for one column of the window, and gives its sum of `grad_output`, which is the bias's.

    `targets` points to the first tap of each of the share's channels, and `READ` reads `grad_output`.
    """
    grad_bias = zeros_over(tl.arange(0, TILE.pixels), share.channel)
    totals = (grad_bias,) * STENCIL.size
    for tile in range(share.part, band_tiles(images, height, width, STENCIL, TILE), share.parts):
        spot = bands_of(tile, share.channel, height, width, STENCIL, TILE)
        values = _column(load_near, input, spot, column, STENCIL)
        for output in tl.static_range(STENCIL.rows):
            grad = READ(grad_output, spot, output * STENCIL.dilation, 0)
            grad_bias += grad
            added = ()
            for row in tl.static_range(STENCIL.size):
                added += (totals[row] + grad * values[output + row],)
            totals = added
    for row in tl.static_range(STENCIL.size):
        tap = row * STENCIL.size + column
        tl.store(targets + tap * tap_stride, tl.sum(totals[row], 0), share.channel < TILE.map_channels)
    return tl.sum(grad_bias, 0)
