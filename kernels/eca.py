"""ECA on tiles of pixels × channels. Each way takes one sweep for each image's sums, and one that scales its channels.

Between them a small launch adds the programs' partial sums in a fixed order, and turns them into the gates, or into
the offsets: what the gates' gradient adds to that of every pixel of a channel.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map

from .activation import sigmoid
from .launch import Launch, block_size, cdiv, kernel, processors
from .statistics import merge_sums, sum_parts_into
from .tiles import WARPS, load, load_row, locate, program_share, store, tile_maps, tiles_in, zeros_over

_BLOCK = tl.constexpr(16)  # the channels of one image that a program of the small launches takes
_MOST_TAPS = 16  # at a time. From 64 on, Triton 3.6's code gives wrong gradients in the emulator


@kernel
def _eca_sums(first, second, partials, bands: tl.int32, pixels: tl.int64, TILE: tl.constexpr):
    """Σ first, or Σ first·second. A part is every `bands`-th tile of one image."""
    part, _, channel = program_share(TILE)
    tiles, total = tiles_in(pixels, TILE), zeros_over(tl.arange(0, TILE.pixels), channel)
    for tile in tl.range(part % bands, tiles, bands, num_stages=3):
        place = locate(part // bands * tiles + tile, channel, pixels, TILE)
        values = load(first, place)
        if second is not None:
            values *= load(second, place)
        total += values
    tl.store(partials + part.to(tl.int64) * TILE.map_channels + channel, tl.sum(total, 0), channel < TILE.map_channels)


@kernel
def _eca_scale(result, source, gates, offsets, pixels: tl.int64, TILE: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, pixels, TILE)
    row = place.image * TILE.map_channels
    values = load(source, place) * load_row(gates + row, channel, TILE.map_channels)[None, :]
    if offsets is not None:
        values += load_row(offsets + row, channel, TILE.map_channels)[None, :]
    store(result, place, values)


@triton.jit
def _neighbour_sums(partials, parts, channel, shift, CHANNELS: tl.constexpr, SIZE: tl.constexpr):
    """For each tap and channel, the channel `shift` away and this image's sum there. A missing one is CHANNELS."""
    neighbour = channel[None, :] + shift[:, None]
    neighbour = tl.where((tl.abs(shift) <= SIZE // 2)[:, None] & (neighbour >= 0), neighbour, CHANNELS)
    partials += tl.program_id(0).to(tl.int64) * parts * CHANNELS
    return neighbour, tl.reshape(merge_sums(partials, parts, CHANNELS, tl.ravel(neighbour), CHANNELS), neighbour.shape)


@kernel
def _eca_gates(
    partials,
    weight,
    means,
    gates,
    parts: tl.int32,
    per_pixel,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
):
    channel = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    mean, logit = tl.zeros(channel.shape, tl.float32), tl.zeros(channel.shape, tl.float32)
    for first in range(0, SIZE, TAPS):
        tap = first + tl.arange(0, TAPS)
        _, sums = _neighbour_sums(partials, parts, channel, tap - SIZE // 2, CHANNELS, SIZE)
        around = sums * per_pixel
        mean += tl.sum(tl.where((tap == SIZE // 2)[:, None], around, 0.0), 0)
        if weight is not None:
            logit += tl.sum(around * load_row(weight, tap, SIZE)[:, None], 0)
    at = tl.program_id(0).to(tl.int64) * CHANNELS + channel
    tl.store(means + at, mean, channel < CHANNELS)
    tl.store(gates + at, 1.0 if weight is None else sigmoid(logit), channel < CHANNELS)


@kernel
def _eca_offsets(
    partials,
    weight,
    means,
    gates,
    offsets,
    weight_partials,
    parts: tl.int32,
    per_pixel,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    TAPS: tl.constexpr,
):
    """A mean's neighbours, in the reverse order, are the gates that it reaches."""
    channel, image = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK), tl.program_id(0).to(tl.int64)
    mean, grad_mean = load_row(means + image * CHANNELS, channel, CHANNELS), tl.zeros(channel.shape, tl.float32)
    row = weight_partials + (image * tl.num_programs(1) + tl.program_id(1)) * SIZE
    for first in range(0, SIZE, TAPS):
        tap = first + tl.arange(0, TAPS)
        reached, grad_gate = _neighbour_sums(partials, parts, channel, SIZE // 2 - tap, CHANNELS, SIZE)
        gate = load_row(gates + image * CHANNELS, reached, CHANNELS)
        grad_logit = grad_gate * gate * (1.0 - gate)
        grad_mean += tl.sum(grad_logit * load_row(weight, tap, SIZE)[:, None], 0)
        tl.store(row + tap, tl.sum(grad_logit * mean[None, :], 1), tap < SIZE)
    tl.store(offsets + image * CHANNELS + channel, grad_mean * per_pixel, channel < CHANNELS)


class Gates:
    """The small launches, for one kind of call. `partials` has the same number of rows of C sums for each image."""

    def __init__(self, images: int, channels: int, area: int, weight: Tensor | None) -> None:
        self.grid, size = (images, cdiv(channels, _BLOCK.value)), 1 if weight is None else weight.numel()
        last = 1 / area, channels, size, block_size(size, largest=_MOST_TAPS)
        self._gates = Launch(_eca_gates, self.grid, *last, num_warps=8)
        self._offsets = Launch(_eca_offsets, self.grid, *last, num_warps=8)

    def forward(self, partials: Tensor, weight: Tensor | None, means: Tensor, gates: Tensor) -> None:
        """Fills the N×C `means` and `gates`, from the sums of the pixels. Without a weight the gates are 1."""
        self._gates(
            partials, weight if weight is None else weight.contiguous(), means, gates, len(partials) // len(means)
        )

    def backward(self, partials: Tensor, weight: Tensor, means: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets and the weight's gradient, from the partial gradients of the gates."""
        offsets, grad_weight = torch.empty_like(gates), torch.empty_like(weight)
        weight_partials = gates.new_empty((self.grid[0] * self.grid[1], weight.numel()))
        self._offsets(
            partials, weight.contiguous(), means, gates, offsets, weight_partials, len(partials) // len(means)
        )
        sum_parts_into(weight_partials, [grad_weight])
        return offsets, grad_weight


def _partial_sums(first: Tensor, second: Tensor | None) -> Tensor:
    (tiling, views), (images, channels, _, _) = tile_maps((first, second), 4096, by_image=True), first.shape
    blocks = images * tiling.tile.channel_blocks
    bands = min(cdiv(4 * processors(first.device), blocks), tiling.tiles // images)
    partials = first.new_empty((images * bands, channels), dtype=torch.float32)
    _eca_sums[(blocks * bands,)](*views, partials, bands, tiling.pixels, tiling.tile, num_warps=WARPS)
    return partials


def _scaled(source: Tensor, gates: Tensor, offsets: Tensor | None, like: Tensor) -> Tensor:
    result = empty_map(like, *like.shape)
    tiling, views = tile_maps((result, source), 4096, by_image=True)
    _eca_scale[tiling.grid](*views, gates, offsets, tiling.pixels, tiling.tile, num_warps=WARPS)
    return result


def _gates_of(input: Tensor, weight: Tensor) -> Gates:
    images, channels, height, width = input.shape
    return Gates(images, channels, height * width, weight)


def saved(input: Tensor, weight: Tensor) -> list[Tensor]:
    """The means and the gates."""
    return [input.new_empty(input.shape[:2], dtype=torch.float32) for _ in range(2)]


def forward(input: Tensor, weight: Tensor) -> list[Tensor]:
    means, gates = saved(input, weight)
    _gates_of(input, weight).forward(_partial_sums(input, None), weight, means, gates)
    return [_scaled(input, gates, None, input), means, gates]


def backward(
    grad_output: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], input: Tensor, weight: Tensor
) -> list[Tensor | None]:
    (means, gates), (needs_input, needs_weight) = extras, needs
    offsets, grad_weight = _gates_of(input, weight).backward(_partial_sums(input, grad_output), weight, means, gates)
    return [_scaled(grad_output, gates, offsets, input) if needs_input else None, grad_weight if needs_weight else None]
