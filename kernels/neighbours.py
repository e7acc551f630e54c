"""Reads and writes at fixed steps from a tile's pixels, in flat views.

A `Spot` holds the tile's addresses once. Each step then costs one addition and a comparison or two, where a place of
its own would cost a dozen instructions.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .tiles import Place, View, pointers_to


class Spot(NamedTuple):
    place: Any
    y: Any
    x: Any
    height: Any
    width: Any
    real: Any  # which of the channels exist


@triton.jit
def dense(pointer, CHANNELS: tl.constexpr):
    """The flat view of a channels-last map that is no slice."""
    return View(pointer, 0, CHANNELS, 1)


@triton.jit
def _within(index, size):
    return index.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def spot_at(site, y, x, height, width, channel, CHANNELS: tl.constexpr):
    """Pixels (y, x) of the site's image, in maps of height × width × `CHANNELS`. They may lie outside it."""
    valid, real = _within(y, height) & _within(x, width), (channel < CHANNELS)[None, :]
    pixel = site.image * height * width + (y * width + x)
    return Spot(Place(0, pixel, channel, valid, valid[:, None] & real), y, x, height, width, real)


@triton.jit
def valid_near(spot, dy, dx):
    return _within(spot.y + dy, spot.height) & _within(spot.x + dx, spot.width)


@triton.jit
def mask_near(spot, dy, dx):
    return valid_near(spot, dy, dx)[:, None] & spot.real


@triton.jit
def pointers_near(view, spot, dy, dx):
    return pointers_to(view, spot.place) + tl.cast(spot.width * dy + dx, tl.int64) * view.pixel_stride


@triton.jit
def load_near(view, spot, dy, dx, outside: tl.constexpr = 0.0):
    """A tile in fp32."""
    return tl.load(pointers_near(view, spot, dy, dx), mask_near(spot, dy, dx), outside).to(tl.float32)


@triton.jit
def store_near(view, spot, dy, dx, values):
    tl.store(pointers_near(view, spot, dy, dx), values, mask_near(spot, dy, dx))
