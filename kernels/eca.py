"""ECA on tiles of pixels × channels: one sweep for each image's sums, and one that scales its channels.

Programs write partial sums, which a small launch adds in a fixed order and turns into the gates.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.eca import through_gates

from .activation import sigmoid
from .launch import block_size, cdiv, processors
from .tiles import WARPS, Tiling, load, locate, program_share, store, tile_maps, tiles_in, view_of


@triton.jit
def _channel_sums(first, second, partials, bands, pixels: tl.int64, TILE: tl.constexpr):
    """Σ first, or Σ first·second. A part is every `bands`-th tile of one image."""
    part, _, channel = program_share(TILE)
    total = tl.zeros(locate(part, channel, pixels, TILE).mask.shape, tl.float32)
    tile = part % bands
    while tile < tiles_in(pixels, TILE):
        place = locate(part // bands * tiles_in(pixels, TILE) + tile, channel, pixels, TILE)
        values = load(first, place)
        if second is not None:
            values *= load(second, place)
        total += values
        tile += bands
    tl.store(partials + part.to(tl.int64) * TILE.map_channels + channel, tl.sum(total, 0), channel < TILE.map_channels)


@triton.jit
def _channel_gates(
    partials, weight, means, gates, bands, per_pixel, CHANNELS: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr
):
    """A program takes 16 channels of one image, and adds up their neighbours' sums itself."""
    image = tl.program_id(0).to(tl.int64)
    channel, tap = tl.program_id(1) * 16 + tl.arange(0, 16), tl.arange(0, TAPS)
    neighbour = channel[None, :] + tap[:, None] - SIZE // 2
    exists = (tap < SIZE)[:, None] & (neighbour >= 0) & (neighbour < CHANNELS)
    total = tl.zeros((64, TAPS, 16), tl.float32)
    start = 0
    while start < bands:
        band = start + tl.arange(0, 64)[:, None, None]
        total += tl.load(
            partials + (image * bands + band) * CHANNELS + neighbour[None], (band < bands) & exists[None], 0.0
        )
        start += 64
    around = tl.sum(total, 0) * per_pixel
    at = image * CHANNELS + channel
    tl.store(means + at, tl.sum(tl.where((tap == SIZE // 2)[:, None], around, 0.0), 0), channel < CHANNELS)
    if weight is None:
        tl.store(gates + at, 1.0, channel < CHANNELS)
    else:
        weights = tl.load(weight + tap, tap < SIZE, 0.0).to(tl.float32)
        tl.store(gates + at, sigmoid(tl.sum(around * weights[:, None], 0)), channel < CHANNELS)


@triton.jit
def _scale_channels(result, source, gates, offsets, pixels: tl.int64, TILE: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, pixels, TILE)
    at = place.image * TILE.map_channels + channel
    values = load(source, place) * tl.load(gates + at, channel < TILE.map_channels, 0.0)[None, :]
    if offsets is not None:
        values += tl.load(offsets + at, channel < TILE.map_channels, 0.0)[None, :]
    store(result, place, values)


def pool(partials: Tensor, weight: Tensor | None, area: int) -> Tensor:
    """The 2×N×C means and gates, from N×bands×C sums over `area` pixels in all. Without a weight the gates are 1."""
    images, bands, channels = partials.shape
    pooled = partials.new_empty((2, images, channels))
    size = 1 if weight is None else weight.numel()
    _channel_gates[images, cdiv(channels, 16)](
        partials, weight, *pooled, bands, 1 / area, channels, size, block_size(size), num_warps=8
    )
    return pooled


def _tiling(like: Tensor) -> Tiling:
    """One image's, so that no tile spans two. `locate` still takes the tiles of the images after it."""
    return tile_maps([like[:1]], 4096, by_image=True)[0]


def _partial_sums(first: Tensor, second: Tensor | None) -> Tensor:
    tiling, views = _tiling(first), [None if x is None else view_of(x) for x in (first, second)]
    images, channels = first.shape[:2]
    bands = min(cdiv(4 * processors(first.device), images * tiling.tile.channel_blocks), tiling.tiles)
    partials = first.new_empty((images, bands, channels), dtype=torch.float32)
    grid = (images * bands * tiling.tile.channel_blocks,)
    _channel_sums[grid](*views, partials, bands, tiling.pixels, tiling.tile, num_warps=WARPS)
    return partials


def _scaled(source: Tensor, gates: Tensor, offsets: Tensor | None, like: Tensor) -> Tensor:
    result = empty_map(like, *like.shape)
    tiling, views = _tiling(result), (view_of(result), view_of(source))
    _scale_channels[(len(like) * tiling.grid[0],)](*views, gates, offsets, tiling.pixels, tiling.tile, num_warps=WARPS)
    return result


def forward(input: Tensor, weight: Tensor) -> list[Tensor]:
    pooled = pool(_partial_sums(input, None), weight.contiguous(), input.shape[2] * input.shape[3])
    return [_scaled(input, pooled[1], None, input), pooled]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], input: Tensor, weight: Tensor
) -> list[Tensor | None]:
    (pooled,) = extras
    gate_grad = _partial_sums(input, grad).sum(1)
    offsets, weight_grad = through_gates(gate_grad, pooled, weight.float(), input.shape[2] * input.shape[3])
    input_grad = _scaled(grad, pooled[1], offsets.contiguous(), input) if needs[0] else None
    return [input_grad, weight_grad if needs[1] else None]
