"""The Sobel stem's forward kernels. A program takes a band of one image's tiles, and writes sums of its own."""

import triton
import triton.language as tl

from .statistics import store_moments
from .stem_tiles import (
    SIDE,
    activated,
    advance,
    exists,
    extent,
    folded,
    load_filters,
    load_mix,
    load_norm,
    load_patches,
    load_reduce,
    pixels_left,
    product,
    share,
    split_rows,
    sum_phases,
    weigh,
)


@triton.jit
def _load_fusion(stem, S: tl.constexpr):
    """What lies between the branches' filters and the fusion's BatchNorm."""
    norm = load_norm(stem, 0, tl.arange(0, SIDE)[:, None] % S.hidden_block, S.hidden, S)
    return folded(norm), load_mix(stem, tl.arange(0, S.rows), S)


@triton.jit
def _tile_values(stem, image, y, x, filters, fusion, CELLS: tl.constexpr, S: tl.constexpr):
    """The input of the fusion's BatchNorm, or without a `fusion` the branches'."""
    values = weigh(filters, tl.trans(load_patches(stem, image, y, x, CELLS)), y, stem, S)
    if fusion is not None:
        values = weigh(fusion[1], activated(values, fusion[0]), y, stem, S)
    return values


@triton.jit(do_not_specialize=["bands"])
def stem_moments(
    stem, moments, OF_FUSION: tl.constexpr, bands, CELLS: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr
):
    """Writes a row for each part and phase. Distances from the first tile's mean keep the variance accurate."""
    part, group = tl.program_id(0) // (4 // S.phases), tl.program_id(0) % (4 // S.phases)
    image, y, x, tiles = share(stem, part, bands, CELLS)
    filters = load_filters(stem, group)
    if OF_FUSION:
        phase, channel = split_rows(group, tl.arange(0, S.rows), S.block, S)
        fusion = _load_fusion(stem, S)
    else:
        phase, channel = split_rows(group, tl.arange(0, SIDE), S.hidden_block, S)
        fusion: tl.constexpr = None  # type: ignore[no-redef]

    sample = tl.where(exists(stem, phase, y, x, CELLS), _tile_values(stem, image, y, x, filters, fusion, CELLS, S), 0.0)
    origin = tl.sum(sample, 1) / tl.maximum(tl.minimum(pixels_left(stem, phase, y, x), CELLS), 1).to(tl.float32)
    first, count = tl.zeros(phase.shape, tl.float32), tl.zeros(phase.shape, tl.int32)
    second = first
    for _ in tl.range(tiles, num_stages=STAGES):
        values = _tile_values(stem, image, y, x, filters, fusion, CELLS, S)
        distance = tl.where(exists(stem, phase, y, x, CELLS), values - origin[:, None], 0.0)
        first += tl.sum(distance, 1)
        second += tl.sum(distance * distance, 1)
        count += tl.minimum(pixels_left(stem, phase, y, x), CELLS)
        y, x = advance(stem, y, x, CELLS)
    total = count.to(tl.float32)
    drift = first / tl.maximum(total, 1.0)
    channels: tl.constexpr = S.channels if OF_FUSION else S.hidden
    store_moments(moments, part * 4 + phase, channel, channels, total, origin + drift, second - drift * first)


@triton.jit(do_not_specialize=["bands"])
def stem_features(stem, features, partials, bands, CELLS: tl.constexpr, STAGES: tl.constexpr, S: tl.constexpr):
    """Writes the fused features, channels-last, and their sums."""
    part, group = tl.program_id(0) // (4 // S.phases), tl.program_id(0) % (4 // S.phases)
    image, y, x, tiles = share(stem, part, bands, CELLS)
    phase, channel = split_rows(group, tl.arange(0, S.rows), S.block, S)
    channel = channel[:, None]
    pixel = phase[:, None] // 2 * stem.width + (phase[:, None] % 2 + 2 * tl.arange(0, CELLS)[None, :])
    filters, fusion = load_filters(stem, group), _load_fusion(stem, S)
    affine = folded(load_norm(stem, S.hidden, channel, S.channels, S))
    total = tl.zeros((S.rows,), tl.float32)
    for _ in tl.range(tiles, num_stages=STAGES):
        values = _tile_values(stem, image, y, x, filters, fusion, CELLS, S)
        valid = exists(stem, phase, y, x, CELLS)
        values = activated(values, affine)
        total += tl.sum(tl.where(valid, values, 0.0), 1)
        corner = features + ((image * stem.height + 2 * y) * stem.width + 2 * x) * S.channels
        tl.store(corner + (pixel * S.channels + channel), values, valid & (channel < S.channels))
        y, x = advance(stem, y, x, CELLS)
    own = tl.arange(0, S.block)
    tl.store(partials + tl.program_id(0).to(tl.int64) * S.channels + own, sum_phases(total, S), own < S.channels)


@triton.jit
def _gated_tap(stem, gates, tap, channel, S: tl.constexpr):
    """These input channels × output channels of the stride-2 filter, times their gates."""
    down, across = tap // 3, tap % 3
    phase, slot = (down + 1) % 2 * 2 + (across + 1) % 2, (2 - down) // 2 * 2 + (2 - across) // 2
    weights = load_reduce(stem, channel + phase * S.block, tl.arange(0, S.block) + slot * S.block, S)
    gate = tl.load(gates + channel, channel < S.channels, 0.0)
    return (weights.to(tl.float32) * gate[:, None]).to(weights.dtype)


@triton.jit
def _load_features(stem, features, y, x, tap, channel, CELLS: tl.constexpr, S: tl.constexpr):
    """cells × channels of what a tap reads."""
    row, column = 2 * y + tap // 3 - 1, 2 * (x + tl.arange(0, CELLS)[:, None]) + tap % 3 - 1
    inside = (row >= 0) & (row < stem.height) & (column >= 0) & (column < stem.width) & (channel < S.channels)[None, :]
    corner = features + (row.to(tl.int64) * stem.width + 2 * x + tap % 3 - 1) * S.channels
    return tl.load(corner + (tl.arange(0, CELLS)[:, None] * (2 * S.channels) + channel[None, :]), inside, 0.0)


@triton.jit(do_not_specialize=["bands"])
def stem_result(
    stem,
    features,
    pooled,
    result,
    CHANNELS_LAST: tl.constexpr,
    bands,
    CELLS: tl.constexpr,
    STAGES: tl.constexpr,
    CHUNK: tl.constexpr,
    S: tl.constexpr,
):
    """The stride-2 convolution, with the gates folded into its weights. Its tiles are cells × channels."""
    rows, columns = extent(stem)
    image, y, x, tiles = share(stem, tl.program_id(0), bands, CELLS)
    gates = pooled + (tl.num_programs(0) // bands + image) * S.channels
    features += image * (stem.height * stem.width) * S.channels
    result += image * (rows * columns) * S.channels
    output = tl.arange(0, S.block)
    if S.norms > S.hidden + S.channels:
        affine = folded(load_norm(stem, S.hidden + S.channels, output[None, :], S.channels, S))
    if CHUNK == 0:
        weights = ()
        for tap in tl.static_range(9):
            weights += (_gated_tap(stem, gates, tap, output, S),)  # type: ignore[assignment]
    for _ in tl.range(tiles, num_stages=STAGES if CHUNK == 0 else 1):
        total = tl.zeros((CELLS, S.block), tl.float32)
        if CHUNK == 0:
            for tap in tl.static_range(9):
                values = _load_features(stem, features, y, x, tap, output, CELLS, S)
                total = product(values, weights[tap], total, stem, S)
        else:
            for step in tl.range(9 * ((S.channels + CHUNK - 1) // CHUNK), num_stages=STAGES):
                channel = step // 9 * CHUNK + tl.arange(0, CHUNK)
                values = _load_features(stem, features, y, x, step % 9, channel, CELLS, S)
                total = product(values, _gated_tap(stem, gates, step % 9, channel, S), total, stem, S)
        if S.norms > S.hidden + S.channels:
            total = activated(total, affine)
        cell = tl.arange(0, CELLS)[:, None]
        if CHANNELS_LAST:
            at = result + (y * columns + x).to(tl.int64) * S.channels + (cell * S.channels + output[None, :])
        else:
            at = result + (y * columns + x) + (output.to(tl.int64)[None, :] * (rows * columns) + cell)
        tl.store(at, total, (cell < columns - x) & (output < S.channels)[None, :])
        y, x = advance(stem, y, x, CELLS)
