"""The Sobel stem's backward kernels, which work the forward pass out again from the image.

A cell's pixels are read by the results of four cells, its slots. Each program writes sums of its own: there are no
atomics.
"""

import triton
import triton.language as tl

from .eca import GATES, band_sums, gate_gradients
from .stem_tiles import (
    SIDE,
    activated,
    advance,
    element_of,
    exists,
    extent,
    folded,
    load_filters,
    load_mix,
    load_norm,
    load_patches,
    load_reduce,
    patch_tap,
    product,
    reading_tap,
    share,
    silu,
    split_rows,
    sum_phases,
    weigh,
)


@triton.jit
def _is_read(group, column, S: tl.constexpr):
    """Whether a (slot, output channel) reads any of a group's phases. The last is read by the most."""
    return reading_tap((group + 1) * S.phases - 1, column // S.block)[2]


@triton.jit
def _load_grad(stem, grad, image, y, x, group, column, CELLS: tl.constexpr, S: tl.constexpr):
    """cells × (slot, output channel), from the result's channels-last gradient."""
    rows, columns = extent(stem)
    slot, output = column[None, :] // S.block, column[None, :] % S.block
    cell = tl.arange(0, CELLS)[:, None] + slot % 2
    inside = (slot // 2 < rows - y) & (cell < columns - x) & (output < S.channels)
    if S.phases < 4:
        inside &= _is_read(group, column, S)[None, :]
    corner = grad + ((image * rows + y) * columns + x) * S.channels
    return tl.load(corner + ((slot // 2 * columns + cell) * S.channels + output), inside, 0.0)


@triton.jit(do_not_specialize=["bands"])
def stem_reduction_sums(
    stem,
    grad,
    gates,
    filter_sums,
    channel_sums,
    bands,
    CELLS: tl.constexpr,
    STAGES: tl.constexpr,
    CHUNK: tl.constexpr,
    S: tl.constexpr,
):
    """A program takes 64 of a group's rows and `CHUNK` (slot, output channel) columns, in which all is linear.

    It writes its share of a part's C×3×3×C `filter_sums`, the stride-2 filter's gradient. With d the gated features'
    gradient, z the features, u the normalised fusion and s the slope of SiLU there, a 5×C row of `channel_sums` gets
    Σ d·z, gate·Σ d·s·u, gate·Σ d·s, Σ s·u and Σ s.
    """
    groups: tl.constexpr = 4 // S.phases
    chunks: tl.constexpr = 4 * S.block // CHUNK
    slices: tl.constexpr = S.rows // SIDE
    piece, first_row = tl.program_id(0) // slices, tl.program_id(0) % slices * SIDE
    part, group, chunk = piece // chunks // groups, piece // chunks % groups, piece % chunks
    image, y, x, tiles = share(stem, part, bands, CELLS)
    row, column = first_row + tl.arange(0, SIDE), chunk * CHUNK + tl.arange(0, CHUNK)
    phase, channel = split_rows(group, row, S.block, S)
    filters, mix = load_filters(stem, group), load_mix(stem, row, S)
    reduce = load_reduce(stem, group * S.rows + row, column, S)
    branch_affine = folded(load_norm(stem, 0, tl.arange(0, SIDE)[:, None] % S.hidden_block, S.hidden, S))
    weight, bias, mean, inverse = load_norm(stem, S.hidden, channel[:, None], S.channels, S)

    by_tap = tl.zeros((SIDE, CHUNK), tl.float32)
    passed_tilt = tl.zeros((SIDE,), tl.float32)
    passed_level, slope_tilt, slope_level = passed_tilt, passed_tilt, passed_tilt
    if chunks > 1:
        tiles = tl.where(_is_read(group, chunk * CHUNK, S), tiles, 1)  # one tile of zeros, not none: see `share`
    for _ in tl.range(tiles, num_stages=STAGES):
        patches = load_patches(stem, image, y, x, CELLS)
        grads = _load_grad(stem, grad, image, y, x, group, column, CELLS, S)
        hidden = activated(weigh(filters, tl.trans(patches), y, stem, S), branch_affine)
        fused = weigh(mix, hidden, y, stem, S) * inverse + -mean * inverse
        valid = exists(stem, phase, y, x, CELLS)
        features, slopes = silu(tl.where(valid, fused * weight + bias, 0.0))
        slopes = tl.where(valid, slopes, 0.0)
        passed = weigh(reduce, tl.trans(grads), y, stem, S) * slopes
        by_tap = product(features, grads, by_tap, stem, S)
        passed_tilt += tl.sum(passed * fused, 1)
        passed_level += tl.sum(passed, 1)
        slope_tilt += tl.sum(slopes * fused, 1)
        slope_level += tl.sum(slopes, 1)
        y, x = advance(stem, y, x, CELLS)

    gate = tl.load(gates + image * S.channels + channel, channel < S.channels, 0.0)
    down, across, is_read = reading_tap(phase[:, None], column[None, :] // S.block)
    output = column[None, :] % S.block
    filter_sums += part.to(tl.int64) * (9 * S.channels * S.channels)
    at = filter_sums + (output * 9 + down * 3 + across) * S.channels + channel[:, None]
    tl.store(at, by_tap * gate[:, None], is_read & (output < S.channels) & (channel < S.channels)[:, None])
    gate_grad = tl.sum(by_tap * load_reduce(stem, group * S.rows + row, column, S).to(tl.float32), 1)
    once = (chunk == 0).to(tl.float32)
    terms = gate_grad, passed_tilt * gate, passed_level * gate, slope_tilt * once, slope_level * once
    own = first_row + tl.arange(0, S.hidden_block)
    for term in tl.static_range(5):
        target = channel_sums + (piece.to(tl.int64) * 5 + term) * S.channels + own
        tl.store(target, sum_phases(terms[term], S), own < S.channels)


@triton.jit(do_not_specialize=["bands"])
def stem_gate_gradients(
    channel_sums, pooled, attention, offsets, partials, bands, per_pixel, SIZE: tl.constexpr, S: tl.constexpr
):
    """Writes what the gates add to the features' gradient, and a row of `partials` for each image and block of gates.

    A row holds the gradients of the fusion's BatchNorm's weight and bias, and then of ECA's weight.
    """
    image, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channel = block * GATES + tl.arange(0, GATES)
    channel_sums += image * bands * (5 * S.channels)
    partials += (image * tl.num_programs(1) + block) * (2 * S.channels + SIZE)
    term = tl.arange(0, 4)[:, None]
    at = tl.ravel((1 + term) * S.channels + channel[None, :])
    inside = tl.ravel((term < 4) & (channel < S.channels)[None, :])
    sums = tl.reshape(band_sums(channel_sums + at, inside, bands, 5 * S.channels), (2, 2, GATES))
    if attention is None:
        offset = tl.zeros((GATES,), tl.float32)
    else:
        weight_grad = partials + 2 * S.channels
        offset = gate_gradients(
            channel_sums, 5 * S.channels, pooled, attention, weight_grad, bands, per_pixel, S.channels, SIZE
        )
    tl.store(offsets + image * S.channels + channel, offset, channel < S.channels)
    own = tl.sum(tl.where(tl.arange(0, 2)[:, None, None] == 0, sums, sums * offset[None, None, :]), 0)
    partials += tl.arange(0, 2)[:, None] * S.channels
    tl.store(partials + channel[None, :], own, (channel < S.channels)[None, :])
    other = tl.arange(0, S.block)[None, :]
    tl.store(partials + other, 0.0, (other < S.channels) & (other // GATES != block))


@triton.jit
def _correction(tilts, levels, share_of_batch, norm, inside):
    """What a BatchNorm on batch statistics adds to its input's gradient, as a factor and a term on that input.

    `tilts` and `levels` point to its weight's and bias's gradients, and `share_of_batch` is 0 if it is frozen.
    """
    scale = -share_of_batch * norm[0] * norm[3]
    factor = tl.load(tilts, inside, 0.0) * scale * norm[3]
    return factor, tl.load(levels, inside, 0.0) * scale - factor * norm[2]


@triton.jit(do_not_specialize=["bands"])
def stem_branch_gradient(
    stem,
    grad,
    gates,
    offsets,
    fusion_sums,
    sums,
    hidden_grad,
    shares,
    bands,
    CELLS: tl.constexpr,
    STAGES: tl.constexpr,
    CHUNK: tl.constexpr,
    S: tl.constexpr,
):
    """Writes a row of `sums` for each part and phase; or, given their total, the channels-last `hidden_grad`.

    With g the gradient of the branches' BatchNorms, t their normalised input and p a pixel's 3×3 patch, a row is
    (2 + C + 2·taps)×(hidden + 1): Σ g·t, Σ g, the gradient of the mix, Σ p·g and Σ p·t. The spare t is 1, which gives
    Σ p. `shares` has 1 / pixels for each of the three BatchNorms that uses the batch's statistics, and 0 for others.
    """
    part, group = tl.program_id(0) // (4 // S.phases), tl.program_id(0) % (4 // S.phases)
    image, y, x, tiles = share(stem, part, bands, CELLS)
    row = tl.arange(0, S.rows)
    phase, channel = split_rows(group, row, S.block, S)
    hidden_phase, k = split_rows(group, tl.arange(0, SIDE), S.hidden_block, S)
    channel, k, pitch = channel[:, None], k[:, None], S.hidden + 1
    filters, mix = load_filters(stem, group), load_mix(stem, row, S)
    branch_norm, fusion_norm = load_norm(stem, 0, k, S.hidden, S), load_norm(stem, S.hidden, channel, S.channels, S)
    centre = tl.where(k == S.hidden, 1.0, -branch_norm[2] * branch_norm[3])
    scale, shift = folded(fusion_norm)
    gate = tl.load(gates + image * S.channels + channel, channel < S.channels, 0.0) * scale
    offset = tl.load(offsets + image * S.channels + channel, channel < S.channels, 0.0) * scale
    fusion_sums += channel
    factor, term = _correction(fusion_sums, fusion_sums + S.channels, shares[2], fusion_norm, channel < S.channels)
    if hidden_grad is not None:
        branch_share = tl.where(k < S.edges, shares[0], shares[1])
        branch_correction = _correction(sums + k, sums + pitch + k, branch_share, branch_norm, k < S.hidden)
    if 4 * S.block == CHUNK:
        reduce = load_reduce(stem, group * S.rows + row, tl.arange(0, CHUNK), S)

    mix_sums, by_grad = tl.zeros((S.rows, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    tilt = tl.zeros((SIDE,), tl.float32)
    by_value, level = by_grad, tilt
    for _ in tl.range(tiles, num_stages=STAGES):
        patches = load_patches(stem, image, y, x, CELLS)
        filtered = weigh(filters, tl.trans(patches), y, stem, S)
        hidden_valid = exists(stem, hidden_phase, y, x, CELLS)
        normalised = tl.where(hidden_valid, filtered * branch_norm[3] + centre, 0.0)
        if hidden_grad is None:
            by_value = product(normalised, patches, by_value, stem, S)
        hidden, hidden_slopes = silu(normalised * branch_norm[0] + branch_norm[1])
        hidden = hidden.to(patches.dtype)  # so that both its products read one copy
        fused = weigh(mix, hidden, y, stem, S)
        if 4 * S.block == CHUNK:
            grads = _load_grad(stem, grad, image, y, x, group, tl.arange(0, CHUNK), CELLS, S)
            carried = weigh(reduce, tl.trans(grads), y, stem, S)
        else:
            carried = tl.zeros((S.rows, CELLS), tl.float32)
            for first in tl.range(0, 4 * S.block, CHUNK, num_stages=1):
                if _is_read(group, first, S):
                    column = first + tl.arange(0, CHUNK)
                    weights = load_reduce(stem, group * S.rows + row, column, S)
                    grads = _load_grad(stem, grad, image, y, x, group, column, CELLS, S)
                    carried = product(weights, tl.trans(grads), carried, stem, S)
        carried = carried * gate + offset
        fused_grad = carried * silu(fused * scale + shift)[1] + (fused * factor + term)
        fused_grad = tl.where(exists(stem, phase, y, x, CELLS), fused_grad, 0.0)
        passed = weigh(tl.trans(mix), fused_grad, y, stem, S) * hidden_slopes
        if hidden_grad is None:
            mix_sums = product(fused_grad, tl.trans(hidden), mix_sums, stem, S)
            by_grad = product(passed, patches, by_grad, stem, S)
            tilt += tl.sum(passed * normalised, 1)
            level += tl.sum(passed, 1)
        else:
            values = passed * folded(branch_norm)[0] + (filtered * branch_correction[0] + branch_correction[1])
            pixel = (image * stem.height + 2 * y + hidden_phase // 2) * stem.width + 2 * x + hidden_phase % 2
            at = (pixel[:, None] + 2 * tl.arange(0, CELLS)[None, :]) * S.hidden + k
            tl.store(hidden_grad + at, values, hidden_valid & (k < S.hidden))
        y, x = advance(stem, y, x, CELLS)

    if hidden_grad is None:
        length: tl.constexpr = (2 + S.channels + 2 * S.taps) * (S.hidden + 1)
        sums += part.to(tl.int64) * 4 * length
        own, value = sums + hidden_phase[:, None] * length + k, tl.arange(0, SIDE)[None, :]
        tl.store(own, tilt[:, None], k < pitch)
        tl.store(own + pitch, level[:, None], k < pitch)
        column_phase, column = split_rows(group, value, S.hidden_block, S)
        inside = (phase[:, None] == column_phase) & (channel < S.channels) & (column < pitch)
        tl.store(sums + column_phase * length + (2 + channel) * pitch + column, mix_sums, inside)
        plane, down, across, is_read = patch_tap(hidden_phase[:, None], value, S)
        own += (plane * 9 + down * 3 + across + 2 + S.channels) * pitch
        tl.store(own, by_grad, is_read & (k < pitch))
        tl.store(own + S.taps * pitch, by_value, is_read & (k < pitch))


@triton.jit
def stem_weight_gradients(
    stem, sums, edge_mix, fusion, edge_mix_grad, texture_grad, fusion_grad, texture_share, S: tl.constexpr
):
    """From the total of `stem_branch_gradient`'s rows. Program j takes channel j of each branch."""
    j, half, pitch = tl.program_id(0), S.channels // 2, S.hidden + 1
    k, tap = j + S.edges, tl.arange(0, SIDE)
    channel, edge = tl.arange(0, S.block), tl.arange(0, 8)
    is_channel, is_edge = channel < S.channels, edge < S.edges

    mix_sums = sums + (2 + channel) * pitch
    by_edge = tl.load(mix_sums[:, None] + edge[None, :], is_channel[:, None] & is_edge[None, :], 0.0)
    by_texture = tl.load(mix_sums + k, is_channel, 0.0)
    fusion_column = tl.load(fusion + channel * S.channels + j, is_channel, 0.0).to(tl.float32)
    edge_mix_row = tl.load(edge_mix + j * S.edges + edge, is_edge, 0.0).to(tl.float32)
    # BatchNorm's backward pass is linear, so it can follow the sums over the patches.
    by_tap, is_tap = sums + (tap + 2 + S.channels) * pitch, tap < S.taps
    by_value, plain = tl.load(by_tap + S.taps * pitch + k, is_tap), tl.load(by_tap + S.taps * pitch + S.hidden, is_tap)
    correction = tl.load(sums + k) * texture_share * by_value + tl.load(sums + pitch + k) * texture_share * plain
    weight, _, _, inverse = load_norm(stem, 0, k, S.hidden, S)
    texture = (tl.load(by_tap + k, is_tap) - correction) * (weight * inverse)

    tl.store(element_of(texture_grad, j, tap // 9, tap // 3 % 3, tap % 3), texture, is_tap)
    tl.store(edge_mix_grad + j * S.edges + edge, tl.sum(by_edge * fusion_column[:, None], 0), is_edge)
    tl.store(fusion_grad + channel * S.channels + j, tl.sum(by_edge * edge_mix_row[None, :], 1), is_channel)
    tl.store(fusion_grad + channel * S.channels + half + j, by_texture, is_channel)
