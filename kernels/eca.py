"""ECA on tiles of pixels × channels: one sweep for each image's sums, and one that scales its channels.

Programs write partial sums, which a small launch adds in a fixed order and turns into the gates.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map

from .activation import sigmoid
from .launch import cdiv, processors
from .statistics import sum_parts
from .tiles import WARPS, Tiling, load, locate, program_share, store, tile_maps, view_of

GATES = tl.constexpr(16)  # that one program works out


@triton.jit
def _channel_sums(first, second, partials, bands, extent, TILE: tl.constexpr):
    """Σ first, or Σ first·second. A part is every `bands`-th tile of one image."""
    part, _, channel = program_share(TILE)
    total = tl.zeros(locate(part, channel, extent, TILE)[3].shape, tl.float32)
    tile = part % bands
    while tile < extent[1]:
        place = locate(part // bands * extent[1] + tile, channel, extent, TILE)
        values = load(first, place)
        if second is not None:
            values *= load(second, place)
        total += values
        tile += bands
    tl.store(partials + part.to(tl.int64) * TILE[0] + channel, tl.sum(total, 0), channel < TILE[0])


@triton.jit
def band_sums(columns, inside, bands, PITCH: tl.constexpr):
    """The sums of some columns over `bands` rows. Latency is all that counts, so many rows are in flight at once."""
    rows: tl.constexpr = 8192 // columns.shape[0]
    total = tl.zeros((rows, columns.shape[0]), tl.float32)
    for start in tl.range(0, bands, rows, loop_unroll_factor=2):
        band = start + tl.arange(0, rows)[:, None]
        total += tl.load(columns[None, :] + band * PITCH, (band < bands) & inside[None, :], 0.0)
    return tl.sum(total, 0)


@triton.jit
def _neighbourhood(CHANNELS: tl.constexpr, SIZE: tl.constexpr):
    """This program's channels, an aligned run of those within their reach, and which of that run exist."""
    margin: tl.constexpr = (SIZE // 2 + 7) // 8 * 8
    first = tl.program_id(1) * GATES
    near = first - margin + tl.arange(0, triton.next_power_of_2(GATES + 2 * margin))
    return first + tl.arange(0, GATES), near, (near >= 0) & (near < CHANNELS)


@triton.jit
def _convolve(values, weight, tap, SIZE: tl.constexpr):
    """`tap` is the one that joins each of `values` to each channel."""
    reaches = (tap >= 0) & (tap < SIZE)
    return tl.sum(tl.where(reaches, values[:, None] * tl.load(weight + tap, reaches, 0.0).to(tl.float32), 0.0), 0)


@triton.jit(do_not_specialize=["bands"])
def _channel_gates(partials, weight, pooled, bands, per_pixel, CHANNELS: tl.constexpr, SIZE: tl.constexpr):
    """A program takes a block of one image's channels, and adds up their neighbours' sums itself."""
    image = tl.program_id(0).to(tl.int64)
    channel, near, inside = _neighbourhood(CHANNELS, SIZE)
    means = band_sums(partials + image * bands * CHANNELS + near, inside, bands, CHANNELS) * per_pixel
    if weight is None:
        gates = tl.full((GATES,), 1.0, tl.float32)
    else:
        gates = sigmoid(_convolve(means, weight, near[:, None] - channel[None, :] + SIZE // 2, SIZE))
    tl.store(pooled + image * CHANNELS + near, means, inside & (near // GATES == tl.program_id(1)))
    tl.store(pooled + (tl.num_programs(0) + image) * CHANNELS + channel, gates, channel < CHANNELS)


@triton.jit
def gate_gradients(
    partials,
    PITCH: tl.constexpr,
    pooled,
    weight,
    weight_grad,
    bands,
    per_pixel,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
):
    """From one image's partial sums of the gates' gradient: what it adds to that of each pixel of a channel.

    The grid is `_channel_gates`'s. This program's share of the weight's gradient goes to `weight_grad`.
    """
    image = tl.program_id(0).to(tl.int64)
    channel, near, inside = _neighbourhood(CHANNELS, SIZE)
    means = tl.load(pooled + image * CHANNELS + channel, channel < CHANNELS, 0.0)
    gates = tl.load(pooled + (tl.num_programs(0) + image) * CHANNELS + near, inside, 0.0)
    logit_grad = band_sums(partials + near, inside, bands, PITCH) * gates * (1.0 - gates)
    tap = channel[None, :] - near[:, None] + SIZE // 2
    offsets = _convolve(logit_grad, weight, tap, SIZE) * per_pixel
    for index in range(SIZE):
        tl.store(weight_grad + index, tl.sum(tl.where(tap == index, logit_grad[:, None] * means[None, :], 0.0)))
    return offsets


@triton.jit(do_not_specialize=["bands"])
def _channel_offsets(
    partials, weight, pooled, offsets, weight_grads, bands, per_pixel, CHANNELS: tl.constexpr, SIZE: tl.constexpr
):
    image, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    partials += image * bands * CHANNELS
    weight_grads += (image * tl.num_programs(1) + block) * SIZE
    values = gate_gradients(partials, CHANNELS, pooled, weight, weight_grads, bands, per_pixel, CHANNELS, SIZE)
    channel = block * GATES + tl.arange(0, GATES)
    tl.store(offsets + image * CHANNELS + channel, values, channel < CHANNELS)


@triton.jit
def _scale_channels(result, source, gates, offsets, extent, TILE: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, extent, TILE)
    at = place[0] * TILE[0] + channel
    values = load(source, place) * tl.load(gates + at, channel < TILE[0], 0.0)[None, :]
    if offsets is not None:
        values += tl.load(offsets + at, channel < TILE[0], 0.0)[None, :]
    store(result, place, values)


def gate_grid(images: int, channels: int) -> tuple[int, int]:
    return images, cdiv(channels, GATES.value)


def pool(partials: Tensor, weight: Tensor | None, area: int) -> Tensor:
    """The 2×N×C means and gates, from N×bands×C sums over `area` pixels in all. Without a weight the gates are 1."""
    images, bands, channels = partials.shape
    pooled = partials.new_empty((2, images, channels))
    size = 1 if weight is None else weight.numel()
    _channel_gates[gate_grid(images, channels)](
        partials, weight, pooled, bands, 1 / area, channels, size, num_warps=WARPS
    )
    return pooled


def _tiling(like: Tensor) -> Tiling:
    """One image's, so that no tile spans two. `locate` still takes the tiles of the images after it."""
    return tile_maps([like[:1]], 4096)[0]


def _partial_sums(first: Tensor, second: Tensor | None) -> Tensor:
    tiling, views = _tiling(first), [None if x is None else view_of(x) for x in (first, second)]
    images, channels = first.shape[:2]
    bands = min(cdiv(4 * processors(first.device), images * tiling.channel_blocks), tiling.extent[1])
    partials = first.new_empty((images, bands, channels), dtype=torch.float32)
    grid = (images * bands * tiling.channel_blocks,)
    _channel_sums[grid](*views, partials, bands, tiling.extent, tiling.tile, num_warps=WARPS)
    return partials


def _scaled(source: Tensor, gates: Tensor, offsets: Tensor | None, like: Tensor) -> Tensor:
    result = empty_map(like, *like.shape)
    tiling, views = _tiling(result), (view_of(result), view_of(source))
    _scale_channels[(len(like) * tiling.grid[0],)](*views, gates, offsets, tiling.extent, tiling.tile, num_warps=WARPS)
    return result


def forward(input: Tensor, weight: Tensor) -> list[Tensor]:
    pooled = pool(_partial_sums(input, None), weight.contiguous(), input.shape[2] * input.shape[3])
    return [_scaled(input, pooled[1], None, input), pooled]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], input: Tensor, weight: Tensor
) -> list[Tensor | None]:
    (pooled,) = extras
    partials, size, area = _partial_sums(input, grad), weight.numel(), input.shape[2] * input.shape[3]
    images, bands, channels = partials.shape
    grid = gate_grid(images, channels)
    offsets, weight_grads = partials.new_empty((images, channels)), partials.new_empty((images * grid[1], 1, 1, size))
    _channel_offsets[grid](
        partials, weight.contiguous(), pooled, offsets, weight_grads, bands, 1 / area, channels, size, num_warps=WARPS
    )
    input_grad = _scaled(grad, pooled[1], offsets, input) if needs[0] else None
    return [input_grad, sum_parts(weight_grads, weight.dtype) if needs[1] else None]
