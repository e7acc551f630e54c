"""Tiles of pixels × channels over maps of one shape, for kernels that treat every pixel alike.

The maps are read where they lie: contiguous, channels-last, sliced or expanded, each in its own way. A kernel takes
each as a `view`, and the tiling as `extent` and `TILE`. Axis 0 of the grid counts channel blocks fastest, then parts;
a part is one tile, or for a reduction every `parts`-th tile. Offsets are 64-bit.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map

from .launch import block_size, cdiv, processors

# The tensor and its strides between images, pixels and channels. The pixel stride is a compile-time constant, because
# Triton notices only multiples of 16 by itself and would read 8 or 24 channels one by one.
View = tuple[Tensor, int, tl.constexpr, int]
WARPS = 8

_constant = functools.cache(tl.constexpr)


class Tiling(NamedTuple):
    extent: tuple[int, int, int]  # pixels in an image, tiles in an image, tiles in all
    tile: tuple[int, int, int]  # channels in all, pixels in a tile, channels in a tile
    channel_blocks: int
    parts: int  # for a reduction: as many as the device holds at once

    @property
    def grid(self) -> tuple[int]:
        return (self.extent[2] * self.channel_blocks,)

    @property
    def reduction_grid(self) -> tuple[int]:
        return (self.parts * self.channel_blocks,)


@functools.lru_cache(1024)
def _tiling(images: int, pixels: int, channels: int, planar: bool, elements: int, programs: int) -> Tiling:
    if planar:
        block_pixels = block_size(pixels, 1, 256)
        block_channels = block_size(channels, 1, elements // block_pixels)
    else:
        block_channels = block_size(channels, 1, 64)
    block_pixels = elements // block_channels
    per_image, channel_blocks = cdiv(pixels, block_pixels), cdiv(channels, block_channels)
    tiles = images * per_image
    parts = cdiv(tiles, cdiv(tiles, max(programs // channel_blocks, 1)))
    return Tiling((pixels, per_image, tiles), (channels, block_pixels, block_channels), channel_blocks, parts)


def view_of(x: Tensor) -> View:
    """A map whose rows do not follow each other evenly is copied, so an output must be dense."""
    _, _, height, width = x.shape
    image, channel, row, column = x.stride()
    if height > 1 and width > 1 and row != width * column:
        return view_of(empty_map(x, *x.shape).copy_(x))
    return x, image, _constant(column if width > 1 else row if height > 1 else image), channel


def tile_maps(maps: Sequence[Tensor | None], elements: int = 2048) -> tuple[Tiling, list[View | None]]:
    """Tiles of `elements` values that suit the first map, and a view of each map."""
    first = maps[0]
    assert first is not None
    images, channels, height, width = first.shape
    pixels = height * width
    views = [None if x is None else view_of(x) for x in maps]
    if images == 1 or all(v is None or v[1] == pixels * v[2].value for v in views):  # as good as one tall image
        images, pixels = 1, images * pixels
        views = [v and (v[0], 0, v[2], v[3]) for v in views]
    return _tiling(images, pixels, channels, first.stride(1) != 1, elements, 3 * processors(first.device)), views


@triton.jit
def program_share(TILE: tl.constexpr):
    """This program's part, the number of parts, and its channels."""
    blocks: tl.constexpr = (TILE[0] + TILE[2] - 1) // TILE[2]
    channel = tl.program_id(0) % blocks * TILE[2] + tl.arange(0, TILE[2])
    return tl.program_id(0) // blocks, tl.num_programs(0) // blocks, channel


@triton.jit
def locate(tile, channel, extent, TILE: tl.constexpr):
    """A tile's place, for `load` and `store`: its image, pixels and channels, and which of its values exist."""
    pixel = (tile % extent[1]).to(tl.int64) * TILE[1] + tl.arange(0, TILE[1])
    inside = (pixel < extent[0])[:, None] & (channel < TILE[0])[None, :]
    return (tile // extent[1]).to(tl.int64), pixel, channel.to(tl.int64), inside


@triton.jit
def _pointers(view, place):
    return view[0] + place[0] * view[1] + place[1][:, None] * view[2] + place[2][None, :] * view[3]


@triton.jit
def load(view, place):
    """A tile in fp32, with zeros past the map's end."""
    return tl.load(_pointers(view, place), place[3], 0.0).to(tl.float32)


@triton.jit
def load_row(values, index, SIZE: tl.constexpr):
    """Items of a vector in fp32, with zeros past its end."""
    return tl.load(values + index, index < SIZE, 0.0).to(tl.float32)


@triton.jit
def store(view, place, values):
    tl.store(_pointers(view, place), values, place[3])
