"""Tiles of pixels × channels, which is how every kernel but the matrix products' goes over a map.

A kernel takes each map as a `View`, so it is read where it lies: contiguous, channels-last, sliced or expanded. It
finds a `Place` and hands that to `load` and `store`. One that treats every pixel alike gets its places from `locate`;
one that reads a pixel's neighbours gets a `Site` from `site_of`.

Axis 0 of the grid counts channel blocks fastest, then parts. A part is one tile, or in a kernel that loops every
`parts`-th tile. Nothing that is compiled in depends on the number of images. Offsets are 64-bit.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map, pitched

from .division import whole
from .launch import block_size, cdiv

WARPS = 8

_constant = functools.cache(tl.constexpr)


class View(NamedTuple):
    pointer: Tensor
    image_stride: int
    pixel_stride: tl.constexpr  # Triton notices only multiples of 16 by itself, and would read 8 or 24 channels singly
    channel_stride: int


class Tile(NamedTuple):
    """A kernel's `TILE`, which is compiled in."""

    pixels: int
    channels: int
    map_channels: int
    channel_blocks: int
    flat: bool = True  # each view's images follow each other as its pixels do, and pixels count through the batch
    vector: int = 1  # an image's pixels are a multiple of this


class Share(NamedTuple):
    part: Any
    parts: Any
    channel: Any


class Site(NamedTuple):
    image: Any
    y: Any
    x: Any
    channel: Any


class Place(NamedTuple):
    image: Any
    pixel: Any
    channel: Any
    valid: Any  # which of the pixels exist
    mask: Any  # which of the pixels × channels exist


class Tiling(NamedTuple):
    tile: Tile
    images: int
    pixels: int  # in each of them

    @property
    def tiles(self) -> int:
        return self.images * cdiv(self.pixels, self.tile.pixels)

    @property
    def grid(self) -> tuple[int]:
        """A program for each tile."""
        return (self.tiles * self.tile.channel_blocks,)

    @property
    def sizes(self) -> tuple[int, int, Tile]:
        """A kernel's `images`, `pixels` and `TILE`."""
        return self.images, self.pixels, self.tile

    def parts(self, programs: int) -> int:
        """Into how many parts of about equal length to cut the tiles, for at most `programs` programs."""
        return cdiv(self.tiles, cdiv(self.tiles, max(programs // self.tile.channel_blocks, 1)))


def has_even_rows(x: Tensor) -> bool:
    """True if a `View` can describe `x`: its pixels are one stride apart."""
    _, _, height, width = x.shape
    return height == 1 or width == 1 or x.stride(2) == width * x.stride(3)


def view_of(x: Tensor) -> View:
    """A map without even rows is copied, so an output must be dense."""
    if not has_even_rows(x):
        x = empty_map(x, *x.shape).copy_(x)
    _, _, height, width = x.shape
    image, channel, row, column = x.stride()
    return View(x, image, _constant(column if width > 1 else row if height > 1 else image), channel)


def flat_view(x: Tensor) -> View:
    """For a flat tile. The map is copied unless it is channels-last, or a slice of such a map's channels."""
    x, pitch = pitched(x)
    return View(x, 0, _constant(pitch), 1)


def tiling_over(images: int, channels: int, pixels: int, elements: int = 1024, widest: int = 64) -> Tiling:
    """Tiles of `elements` values over flat views, none of which spans two images."""
    block = block_size(channels, 1, widest)
    return Tiling(Tile(max(1, elements // block), block, channels, cdiv(channels, block)), images, pixels)


def tile_maps(
    maps: Sequence[Tensor | None], elements: int = 2048, widest: int = 64, by_image: bool = False
) -> tuple[Tiling, list[View | None]]:
    """Tiles of `elements` values that suit the first map, and a view of each map, all of one shape.

    Args:
        widest: The most channels in a tile of a channels-last map.
        by_image: No tile spans two images, and a place's `image` is true.
    """
    first = maps[0]
    assert first is not None
    images, channels, height, width = first.shape
    pixels, views = height * width, [None if x is None else view_of(x) for x in maps]
    if first.stride(1) != 1:
        widest = elements // block_size(pixels, 1, 256)
    tile = tiling_over(images, channels, pixels, elements, widest).tile
    if not by_image and all(
        v is None or v.image_stride == pixels * v.pixel_stride.value or images == v.channel_stride == 1 for v in views
    ):
        return Tiling(tile, 1, images * pixels), [v and v._replace(image_stride=0) for v in views]
    return Tiling(tile._replace(flat=False, vector=math.gcd(pixels, 8)), images, pixels), views


@triton.jit
def program_share(TILE: tl.constexpr):
    channel = tl.program_id(0) % TILE.channel_blocks * TILE.channels + tl.arange(0, TILE.channels)
    return Share(tl.program_id(0) // TILE.channel_blocks, tl.num_programs(0) // TILE.channel_blocks, channel)


@triton.jit
def tiles_in(pixels, TILE: tl.constexpr):
    return tl.cast((pixels + TILE.pixels - 1) // TILE.pixels, tl.int32)


@triton.jit
def _place(image, pixel, channel, valid, TILE: tl.constexpr):
    mask = valid[:, None] & (channel < TILE.map_channels)[None, :]
    return Place(tl.cast(image, tl.int64), pixel, channel.to(tl.int64), valid, mask)


@triton.jit
def locate(tile, channel, pixels, TILE: tl.constexpr):
    """The place of a tile of `tile_maps`. There are `images * tiles_in(pixels, TILE)` of them."""
    image = 0
    if not TILE.flat:
        image, tile = tile // tiles_in(pixels, TILE), tile % tiles_in(pixels, TILE)
    first, within = tl.cast(tile, tl.int64) * TILE.pixels, tl.arange(0, TILE.pixels)
    left = whole(tl.minimum(pixels - first, TILE.pixels).to(tl.int32), TILE.vector)
    return _place(image, first + within, channel, within < left, TILE)


@triton.jit
def site_of(program, height, width, TILE: tl.constexpr):
    """The site of a program of `tiling_over`'s grid. Past the image's end, its rows reach `height`."""
    tile, tiles = program // TILE.channel_blocks, tiles_in(height * width, TILE)
    pixel = tile % tiles * TILE.pixels + tl.arange(0, TILE.pixels)
    channel = program % TILE.channel_blocks * TILE.channels + tl.arange(0, TILE.channels)
    return Site((tile // tiles).to(tl.int64), pixel // width, pixel % width, channel)


@triton.jit
def pointers_to(view, place):
    pixels = view.pointer + place.image * view.image_stride + place.pixel[:, None] * view.pixel_stride
    return pixels + place.channel[None, :] * view.channel_stride


@triton.jit
def load(view, place, outside: tl.constexpr = 0.0):
    """A tile in fp32."""
    return tl.load(pointers_to(view, place), place.mask, outside).to(tl.float32)


@triton.jit
def store(view, place, values):
    tl.store(pointers_to(view, place), values, place.mask)


@triton.jit
def load_row(values, index, SIZE: tl.constexpr):
    """Items of a vector in fp32, with zeros past its end."""
    return tl.load(values + index, index < SIZE, 0.0).to(tl.float32)


@triton.jit
def zeros_over(rows, columns):
    """An fp32 tile with a row and a column for each element of two vectors."""
    return tl.zeros((rows[:, None] + columns[None, :]).shape, tl.float32)
