"""The Sobel stem's forward kernels. Programs that sum take every `bands`-th tile of one image, and write a row each."""

import triton
import triton.language as tl

from .statistics import add_distances, start_distances, store_moments
from .stem_tiles import (
    folded,
    load_filters,
    load_matrix,
    load_mix,
    load_norm,
    load_patches,
    normalise_silu,
    product,
)


@triton.jit
def _tile_values(stem, image, start, filters, affine, mix, S: tl.constexpr):
    """The input of the fusion's BatchNorm, or without a `mix` the branches', at the pixels from `start` on."""
    pixel = start + tl.arange(0, S.pixels)
    valid = pixel < stem.height * stem.width
    patches = load_patches(stem, image, pixel // stem.width, pixel % stem.width, valid, S)
    values = product(patches, filters, None, stem, S)
    if mix is not None:
        values = product(normalise_silu(values, affine), mix, None, stem, S)
    return values, valid[:, None]


@triton.jit
def stem_moments(stem, moments, bands, OF_FUSION: tl.constexpr, S: tl.constexpr):
    """Sums distances from the first tile's mean, which keeps the variance accurate far from zero."""
    part, area = tl.program_id(0), stem.height * stem.width
    image, start = (part // bands).to(tl.int64), part % bands * S.pixels
    filters = load_filters(stem, S)
    if OF_FUSION:
        channel = tl.arange(0, S.channel_block)
        affine, mix = folded(load_norm(stem, 0, tl.arange(0, S.hidden_block), S.hidden, S)), load_mix(stem, channel, S)
    else:
        channel = tl.arange(0, S.hidden_block)
        affine: tl.constexpr = None  # type: ignore[no-redef]
        mix: tl.constexpr = None  # type: ignore[no-redef]

    values = _tile_values(stem, image, start, filters, affine, mix, S)[0]
    sums = start_distances(values, start + tl.arange(0, S.pixels) < area)
    for first in range(start, area, bands * S.pixels):
        values = _tile_values(stem, image, first, filters, affine, mix, S)[0]
        sums = add_distances(sums, values, first + tl.arange(0, S.pixels) < area)
    store_moments(moments, part, channel, S.channels if OF_FUSION else S.hidden, sums)


@triton.jit
def stem_features(stem, features, partials, bands, S: tl.constexpr):
    """Writes the fused features, channels-last, and their sums."""
    part, area = tl.program_id(0).to(tl.int64), stem.height * stem.width
    image, start = part // bands, tl.program_id(0) % bands * S.pixels
    channel = tl.arange(0, S.channel_block)
    filters, mix = load_filters(stem, S), load_mix(stem, channel, S)
    branch_affine = folded(load_norm(stem, 0, tl.arange(0, S.hidden_block), S.hidden, S))
    fusion_affine = folded(load_norm(stem, S.hidden, channel, S.channels, S))
    total = tl.zeros((S.pixels, S.channel_block), tl.float32)
    while start < area:
        values, valid = _tile_values(stem, image, start, filters, branch_affine, mix, S)
        values = tl.where(valid, normalise_silu(values, fusion_affine), 0.0)
        total += values
        pixel = image * area + start + tl.arange(0, S.pixels)[:, None]
        tl.store(features + pixel * S.channels + channel[None, :], values, valid & (channel < S.channels)[None, :])
        start += bands * S.pixels
    tl.store(partials + part * S.channels + channel, tl.sum(total, 0), channel < S.channels)


@triton.jit
def _add_tap(total, tap, stem, features, reduce, gates, y, x, valid, output, S: tl.constexpr):
    y, x = 2 * y + tap // 3 - 1, 2 * x + tap % 3 - 1
    valid &= (y >= 0) & (y < stem.height) & (x >= 0) & (x < stem.width)
    pixels = features + (y * stem.width + x).to(tl.int64)[:, None] * S.channels
    for first in range(0, S.channels, S.slice_block):
        channel = first + tl.arange(0, S.slice_block)
        values = tl.load(pixels + channel[None, :], valid[:, None] & (channel < S.channels)[None, :], 0.0)
        weights = load_matrix(
            reduce + tap * S.channels * S.channels, output[None, :], channel[:, None], S.channels, S.channels
        )
        gate = tl.load(gates + channel, channel < S.channels, 0.0)
        total = product(values, weights.to(tl.float32) * gate[:, None], total, stem, S)
    return total


@triton.jit
def stem_result(stem, features, reduce, gates, result, channel_step, pixel_step, S: tl.constexpr):
    """The stride-2 convolution, with the gates folded into its tap×output×input weights. A tile to a program."""
    cells = stem.rows * stem.columns
    tiles = (cells + S.pixels - 1) // S.pixels
    image, cell = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * S.pixels + tl.arange(0, S.pixels)
    y, x, valid = cell // stem.columns, cell % stem.columns, cell < cells
    features += image * (stem.height * stem.width) * S.channels
    output = tl.arange(0, S.channel_block)
    total = tl.zeros((S.pixels, S.channel_block), tl.float32)
    for tap in range(9):
        total = _add_tap(total, tap, stem, features, reduce, gates + image * S.channels, y, x, valid, output, S)
    if S.norms > S.hidden + S.channels:
        total = normalise_silu(total, folded(load_norm(stem, S.hidden + S.channels, output, S.channels, S)))
    at = (
        image * cells * S.channels
        + cell.to(tl.int64)[:, None] * pixel_step
        + output.to(tl.int64)[None, :] * channel_step
    )
    tl.store(result + at, total, valid[:, None] & (output < S.channels)[None, :])
