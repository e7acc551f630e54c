"""The Sobel stem's backward kernels, which work the forward pass out again from the image.

The image is cut into 2×2 cells, one for each pixel of the result, and a pixel's place in its cell is its phase. All the
pixels of a phase are read by the same one, two or four taps of the stride-2 filter, so a program takes one phase, in
every `bands`-th tile of one image's cells. The four phases of a tile run side by side and share the second-level cache.
Each program writes sums of its own: there are no atomics.
"""

import triton
import triton.language as tl

from .stem_tiles import (
    folded,
    load_filters,
    load_matrix,
    load_mix,
    load_norm,
    load_patches,
    normalise_silu,
    product,
    silu,
)


@triton.jit
def _share(bands, S: tl.constexpr):
    """This program's image, its phase's row and column, and its first cell."""
    part, phase = tl.program_id(0) // 4, tl.program_id(0) % 4
    return (part // bands).to(tl.int64), phase // 2, phase % 2, part % bands * S.pixels


@triton.jit
def _locate(stem, start, phase_y, phase_x, S: tl.constexpr):
    cell = start + tl.arange(0, S.pixels)
    y, x = cell // stem.columns * 2 + phase_y, cell % stem.columns * 2 + phase_x
    return cell, y, x, (y < stem.height) & (x < stem.width)


@triton.jit
def _tap(slot, phase_y, phase_x):
    """The tap by which a result pixel reads the phase, and whether it does. Slots: here, right, below, diagonal."""
    return (1 + phase_y - slot // 2 * 2) * 3 + 1 + phase_x - slot % 2 * 2, (slot // 2 <= phase_y) & (
        slot % 2 <= phase_x
    )


@triton.jit
def _load_grad(stem, grad, place, slot, is_read, output, S: tl.constexpr):
    cell, y, x, valid = place
    valid &= is_read & (y // 2 + slot // 2 < stem.rows) & (x // 2 + slot % 2 < stem.columns)
    at = (cell + slot // 2 * stem.columns + slot % 2).to(tl.int64)[:, None] * S.channels + output[None, :]
    return tl.load(grad + at, valid[:, None] & (output < S.channels)[None, :], 0.0)


@triton.jit
def _add_slice(total, slot, first, stem, grad, reduce, place, phase_y, phase_x, channel, S: tl.constexpr):
    tap, is_read = _tap(slot, phase_y, phase_x)
    output = first + tl.arange(0, S.slice_block)
    matrix = reduce + tl.where(is_read, tap, 0) * S.channels * S.channels
    weights = load_matrix(matrix, output[:, None], channel[None, :], S.channels, S.channels)
    return product(_load_grad(stem, grad, place, slot, is_read, output, S), weights, total, stem, S)


@triton.jit
def _carry_back(stem, grad, reduce, place, phase_y, phase_x, channel, S: tl.constexpr):
    """The gated features' gradient, from the result's. Unrolled, the weights stay in registers, if they are few."""
    total = tl.zeros((S.pixels, channel.shape[0]), tl.float32)
    if S.channel_block == 16:
        for slot in tl.static_range(4):
            total = _add_slice(total, slot, 0, stem, grad, reduce, place, phase_y, phase_x, channel, S)
    else:
        for step in tl.range(4 * ((S.channels + S.slice_block - 1) // S.slice_block), num_stages=2):
            first = step // 4 * S.slice_block
            total = _add_slice(total, step % 4, first, stem, grad, reduce, place, phase_y, phase_x, channel, S)
    return total


@triton.jit
def _add_filter_gradient(total, slot: tl.constexpr, stem, grad, place, phase_y, phase_x, features, S: tl.constexpr):
    _, is_read = _tap(slot, phase_y, phase_x)
    values = _load_grad(stem, grad, place, slot, is_read, tl.arange(0, S.channel_block), S)
    return product(tl.trans(values), features, total, stem, S)


@triton.jit
def stem_reduction_sums(stem, grad, reduce, filter_sums, slope_sums, bands, S: tl.constexpr):
    """Writes its taps of N·bands×9×C×C `filter_sums`, and a 4×C row of `slope_sums`. Grid axis 1 slices channels."""
    image, phase_y, phase_x, start = _share(bands, S)
    cells = stem.rows * stem.columns
    grad += image * cells * S.channels
    channel = tl.program_id(1) * S.slice_block + tl.arange(0, S.slice_block)
    filters, mix = load_filters(stem, S), load_mix(stem, channel, S)
    branch_affine = folded(load_norm(stem, 0, tl.arange(0, S.hidden_block), S.hidden, S))
    weight, bias, mean, inverse = load_norm(stem, S.hidden, channel, S.channels, S)

    here = tl.zeros((S.channel_block, S.slice_block), tl.float32)
    right, below, diagonal = here, here, here
    passed_tilt = tl.zeros((S.pixels, S.slice_block), tl.float32)
    passed_level, slope_tilt, slope_level = passed_tilt, passed_tilt, passed_tilt
    while start < cells:
        place = _locate(stem, start, phase_y, phase_x, S)
        patches = load_patches(stem, image, place[1], place[2], place[3], S)
        hidden = normalise_silu(product(patches, filters, None, stem, S), branch_affine)
        fused = (product(hidden, mix, None, stem, S) - mean) * inverse
        features, slopes = silu(fused * weight + bias)
        slopes = tl.where(place[3][:, None], slopes, 0.0)  # the features need no mask: there the gradient loads as zero
        passed = _carry_back(stem, grad, reduce, place, phase_y, phase_x, channel, S) * slopes
        passed_tilt += passed * fused
        passed_level += passed
        slope_tilt += slopes * fused
        slope_level += slopes
        here = _add_filter_gradient(here, 0, stem, grad, place, phase_y, phase_x, features, S)
        right = _add_filter_gradient(right, 1, stem, grad, place, phase_y, phase_x, features, S)
        below = _add_filter_gradient(below, 2, stem, grad, place, phase_y, phase_x, features, S)
        diagonal = _add_filter_gradient(diagonal, 3, stem, grad, place, phase_y, phase_x, features, S)
        start += bands * S.pixels

    program, output = tl.program_id(0).to(tl.int64), tl.arange(0, S.channel_block)[:, None]
    by_slot, by_term = (here, right, below, diagonal), (passed_tilt, passed_level, slope_tilt, slope_level)
    for index in tl.static_range(4):
        tap, is_read = _tap(index, phase_y, phase_x)
        at = ((program // 4 * 9 + tap) * S.channels + output) * S.channels + channel[None, :]
        tl.store(filter_sums + at, by_slot[index], is_read & (output < S.channels) & (channel < S.channels)[None, :])
        tl.store(
            slope_sums + (program * 4 + index) * S.channels + channel, tl.sum(by_term[index], 0), channel < S.channels
        )


@triton.jit
def _through_norm(
    grad, normalised, norm, corrections, first: tl.constexpr, channel, count: tl.constexpr, S: tl.constexpr
):
    at, exists = corrections + first + channel[None, :], (channel < count)[None, :]
    tilt, level = tl.load(at, exists, 0.0), tl.load(at + S.norms, exists, 0.0)
    return (grad - level - normalised * tilt) * (norm[0] * norm[3])


@triton.jit
def stem_branch_gradient(
    stem, grad, reduce, gates, offsets, corrections, partials, hidden_grad, bands, S: tl.constexpr
):
    """Writes either a row of `partials`, or the gradient of the branches' filters' outputs, channels-last.

    A row is (C + 2 + 2·taps)×hidden_block: the gradient of the mix, Σ g·t, Σ g, Σ p·g and Σ p·t, in the terms of
    `Stem.branch_sums`. The spare column of t holds ones, which gives Σ p.
    """
    image, phase_y, phase_x, start = _share(bands, S)
    cells = stem.rows * stem.columns
    grad += image * cells * S.channels
    channel, k = tl.arange(0, S.channel_block), tl.arange(0, S.hidden_block)
    filters, mix = load_filters(stem, S), load_mix(stem, channel, S)
    branch_norm, fusion_norm = load_norm(stem, 0, k, S.hidden, S), load_norm(stem, S.hidden, channel, S.channels, S)
    gate = tl.load(gates + image * S.channels + channel, channel < S.channels, 0.0)[None, :]
    offset = tl.load(offsets + image * S.channels + channel, channel < S.channels, 0.0)[None, :]

    mix_sums = tl.zeros((S.channel_block, S.hidden_block), tl.float32)
    tilt = tl.zeros((S.pixels, S.hidden_block), tl.float32)
    by_grad = tl.zeros((S.tap_block, S.hidden_block), tl.float32)
    level, by_value = tilt, by_grad
    while start < cells:
        place = _locate(stem, start, phase_y, phase_x, S)
        y, x, valid = place[1], place[2], place[3]
        patches = load_patches(stem, image, y, x, valid, S)
        normalised = (product(patches, filters, None, stem, S) - branch_norm[2]) * branch_norm[3]
        hidden, hidden_slopes = silu(normalised * branch_norm[0] + branch_norm[1])
        weights = (
            load_mix(stem, channel, S) if S.channel_block > 32 else mix
        )  # too large to keep in shared memory twice
        fused = (product(hidden, weights, None, stem, S) - fusion_norm[2]) * fusion_norm[3]
        fused_grad = _carry_back(stem, grad, reduce, place, phase_y, phase_x, channel, S) * gate + offset
        fused_grad *= silu(fused * fusion_norm[0] + fusion_norm[1])[1]
        fused_grad = _through_norm(fused_grad, fused, fusion_norm, corrections, S.hidden, channel, S.channels, S)
        fused_grad = tl.where(valid[:, None], fused_grad, 0.0)
        weights = load_mix(stem, channel, S) if S.channel_block > 32 else mix
        passed = product(fused_grad, tl.trans(weights), None, stem, S) * hidden_slopes
        if hidden_grad is None:
            mix_sums = product(tl.trans(fused_grad), hidden, mix_sums, stem, S)
            tilt += passed * normalised
            level += passed
            by_grad = product(tl.trans(patches), passed, by_grad, stem, S)
            by_value = product(tl.trans(patches), tl.where(k[None, :] == S.hidden, 1.0, normalised), by_value, stem, S)
        else:
            pixel = (image * stem.height + y) * stem.width + x
            passed = _through_norm(passed, normalised, branch_norm, corrections, 0, k, S.hidden, S)
            tl.store(
                hidden_grad + pixel[:, None] * S.hidden + k[None, :], passed, valid[:, None] & (k < S.hidden)[None, :]
            )
        start += bands * S.pixels

    if hidden_grad is None:
        row = partials + tl.program_id(0).to(tl.int64) * ((S.channels + 2 + 2 * S.taps) * S.hidden_block)
        tl.store(row + channel[:, None] * S.hidden_block + k[None, :], mix_sums, (channel < S.channels)[:, None])
        row += S.channels * S.hidden_block
        tl.store(row + k, tl.sum(tilt, 0))
        tl.store(row + S.hidden_block + k, tl.sum(level, 0))
        tap = tl.arange(0, S.tap_block)[:, None]
        tl.store(row + (2 + tap) * S.hidden_block + k[None, :], by_grad, tap < S.taps)
        tl.store(row + (2 + S.taps + tap) * S.hidden_block + k[None, :], by_value, tap < S.taps)
