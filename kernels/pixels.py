"""Channels-last maps for kernels that read a pixel's neighbours.

A map is passed as its tensor and its pitch, the distance between pixels, which is a compile-time constant so that
narrow maps keep their vector loads. A program takes one tile of pixels × channels of one image. Offsets are 64-bit.
"""

import triton
import triton.language as tl

from .launch import block_size, cdiv

# Sizes vary from call to call and gain nothing from being compiled in.
sized_jit = triton.jit(do_not_specialize=["height", "width", "length", "count"])


def tiles_over(
    images: int, channels: int, pixels: int, elements: int = 1024, widest: int = 64
) -> tuple[tuple[int], tuple[int, int, int]]:
    """The grid and `TILE` (channels in all, pixels in a tile, channels in a tile) for images of `pixels` pixels."""
    block_channels = block_size(channels, 1, widest)
    block_pixels = max(1, elements // block_channels)
    programs = images * cdiv(pixels, block_pixels) * cdiv(channels, block_channels)
    return (programs,), (channels, block_pixels, block_channels)


@triton.jit
def place_of(program, height, width, TILE: tl.constexpr):
    """A tile's image, its pixels' rows and columns, and its channels. Past the image's end, rows reach `height`."""
    blocks: tl.constexpr = (TILE[0] + TILE[2] - 1) // TILE[2]
    tiles = (height * width + TILE[1] - 1) // TILE[1]
    pixel = program // blocks % tiles * TILE[1] + tl.arange(0, TILE[1])
    channel = program % blocks * TILE[2] + tl.arange(0, TILE[2])
    return (program // blocks // tiles).to(tl.int64), pixel // width, pixel % width, channel


@triton.jit
def zeros_over(rows, columns):
    """An fp32 tile with a row and a column for each element of two vectors."""
    return tl.zeros((rows[:, None] + columns[None, :]).shape, tl.float32)


@triton.jit
def _address(PITCH: tl.constexpr, image, y, x, channel, height, width, TILE: tl.constexpr):
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    pixel = image * height * width + (y * width + x)
    return pixel[:, None] * PITCH + channel[None, :], inside[:, None] & (channel < TILE[0])[None, :]


@triton.jit
def read(source, PITCH: tl.constexpr, image, y, x, channel, height, width, TILE: tl.constexpr, outside=0.0):
    """Pixels (y, x) of a height×width image in fp32."""
    offset, inside = _address(PITCH, image, y, x, channel, height, width, TILE)
    return tl.where(inside, tl.load(source + offset, inside, 0.0).to(tl.float32), outside)


@triton.jit
def write(target, image, y, x, channel, height, width, TILE: tl.constexpr, values):
    """Those of the pixels (y, x) that lie inside a dense image."""
    offset, inside = _address(TILE[0], image, y, x, channel, height, width, TILE)
    tl.store(target + offset, values, inside)
