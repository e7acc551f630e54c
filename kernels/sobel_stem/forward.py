"""The Sobel stem's forward passes. Each program that sums writes a row of its own."""

import triton
import triton.language as tl

from ..batch_norm import load_statistics, record_statistics
from ..launch import kernel
from ..statistics import add_distances, start_distances, store_moments
from .strips import band_of, convolve, fetch_row, fuse, load_layers, load_terms, norm_silu, product, strip_at, windows


@triton.jit
def _norm_input(above, here, below, layers, stem, OF_FUSION: tl.constexpr, S: tl.constexpr):
    return (
        fuse(above, here, below, layers, stem, S)
        if OF_FUSION
        else convolve(above, here, below, layers.filters, stem, S)
    )


@kernel
def stem_moments(stem, moments, bands: tl.int32, OF_FUSION: tl.constexpr, S: tl.constexpr):
    """The moments of the fused channels, or of the hidden ones, before their BatchNorms."""
    image, left, start, stop = band_of(tl.program_id(0), bands, stem.width, stem.height, S)
    strip, layers = strip_at(stem, image, left, S), load_layers(stem, tl.arange(0, S.channel_block), S)
    above, here = windows(fetch_row(stem, strip, start - 1), S), windows(fetch_row(stem, strip, start), S)
    fetched = fetch_row(stem, strip, start + 1)
    sums = start_distances(_norm_input(above, here, windows(fetched, S), layers, stem, OF_FUSION, S), strip.valid)
    for y in range(start, stop):
        below, fetched = windows(fetched, S), fetch_row(stem, strip, y + 2)
        sums = add_distances(sums, _norm_input(above, here, below, layers, stem, OF_FUSION, S), strip.valid)
        above, here = here, below
    channel = tl.arange(0, S.channel_block if OF_FUSION else S.hidden_block)
    store_moments(moments, tl.program_id(0), channel, S.channels if OF_FUSION else S.hidden, sums)


@kernel
def stem_features(stem, features, partials, bands: tl.int32, S: tl.constexpr):
    """Writes the fused features, channels-last, and their sums."""
    image, left, start, stop = band_of(tl.program_id(0), bands, stem.width, stem.height, S)
    channel = tl.arange(0, S.channel_block)
    strip, layers = strip_at(stem, image, left, S), load_layers(stem, channel, S)
    features += (image * stem.height * stem.width + strip.x[:, None]) * S.channels + channel[None, :]
    mask = strip.valid[:, None] & (channel < S.channels)[None, :]

    total = tl.zeros((S.pixels, S.channel_block), tl.float32)
    above, here = windows(fetch_row(stem, strip, start - 1), S), windows(fetch_row(stem, strip, start), S)
    fetched = fetch_row(stem, strip, start + 1)
    for y in range(start, stop):
        below, fetched = windows(fetched, S), fetch_row(stem, strip, y + 2)
        values = norm_silu(fuse(above, here, below, layers, stem, S), layers.fusion_norm, stem).value
        tl.store(features + tl.cast(y * stem.width, tl.int64) * S.channels, values, mask)
        total += values
        above, here = here, below
    sums = tl.sum(tl.where(strip.valid[:, None], total, 0.0), 0)
    tl.store(partials + tl.program_id(0).to(tl.int64) * S.channels + channel, sums, channel < S.channels)


@triton.jit
def _track(norm, statistics, count, CHANNELS: tl.constexpr, S: tl.constexpr):
    if norm.running_mean is not None:
        channel = tl.arange(0, S.channel_block)
        found = load_statistics(statistics, statistics + S.norms, channel, CHANNELS, count)
        record_statistics(norm, found, None, 0, channel, CHANNELS)


@kernel
def stem_result(stem, features, gates, result, norms, statistics, count, PLANAR: tl.constexpr, S: tl.constexpr):
    """The stride-2 convolution, with the gates folded into its weights. A program takes a run of the result's pixels.

    As the last launch, it also moves the running statistics of the `norms`, towards those of `count` values.
    """
    if tl.program_id(0) == 0:
        _track(norms.edges, statistics, count, S.edges, S)
        _track(norms.texture, statistics + S.edges, count, S.channels // 2, S)
        _track(norms.fusion, statistics + S.hidden, count, S.channels, S)
    area = stem.result_height * stem.result_width
    tiles = tl.cdiv(area, S.pixels)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * S.pixels + tl.arange(0, S.pixels)
    top, left = pixel // stem.result_width * 2 - 1, pixel % stem.result_width * 2 - 1
    features += ((image * stem.height + top) * stem.width + left)[:, None] * S.channels
    output = tl.arange(0, S.channel_block)
    total = tl.zeros((S.pixels, S.channel_block), tl.float32)
    for step in range(9 * ((S.channels + S.slice_block - 1) // S.slice_block)):
        tap, channel = step % 9, tl.arange(0, S.slice_block) + step // 9 * S.slice_block
        y, x = top + tap // 3, left + tap % 3
        inside = (y >= 0) & (y < stem.height) & (x >= 0) & (x < stem.width)
        offsets = tl.cast(tap // 3 * stem.width + tap % 3, tl.int64) * S.channels + channel[None, :]
        values = tl.load(features + offsets, inside[:, None] & (channel < S.channels)[None, :], 0.0)
        weights = tl.load(stem.reduce + (tap * S.channel_block + output[None, :]) * S.channel_block + channel[:, None])
        gate = tl.load(gates + image * S.channels + channel, channel < S.channels, 0.0)
        total = product(values, weights.to(tl.float32) * gate[:, None], total, stem, S)
    if S.norms > S.hidden + S.channels:
        total = norm_silu(total, load_terms(stem, S.hidden + S.channels, output, S.channels, S), stem).value
    pixel_stride, channel_stride = (1, area) if PLANAR else (S.channels, 1)
    result += image * area * S.channels + pixel.to(tl.int64)[:, None] * pixel_stride
    exists = (pixel < area)[:, None] & (output < S.channels)[None, :]
    tl.store(result + output.to(tl.int64)[None, :] * channel_stride, total, exists)
