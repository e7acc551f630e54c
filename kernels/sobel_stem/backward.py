"""The Sobel stem's two backward passes, which work the forward pass out again from the image.

The first goes back through the stride-2 convolution, as far as the sums that ECA and the fusion's BatchNorm need. The
second goes on from there through the fusion and the branches. Each program writes sums of its own, without atomics.
"""

import triton
import triton.language as tl

from ..launch import kernel
from ..tiles import load_row
from .strips import (
    WINDOW,
    Filters,
    band_of,
    convolve,
    fetch_row,
    fuse,
    load_layers,
    norm_silu,
    product,
    strip_at,
    windows,
)


@triton.jit
def _pixel_product(a, b, total, stem, S: tl.constexpr):
    """total + aᵀ·b: a sum over the pixels. Rounding comes first, which leaves less to transpose.

    Triton shares every product of a loop among the warps as it does the last: by rows if that is tall, else by columns.
    So where there are too few pixels to go round, this one is turned on its side.
    """
    dtype: tl.constexpr = stem.image.dtype.element_ty
    if S.pixels < 16 * S.warps:
        total = tl.trans(product(tl.trans(b.to(dtype)), a, tl.trans(total), stem, S))
    else:
        total = product(tl.trans(a.to(dtype)), b, total, stem, S)
    return total


@triton.jit
def _paired(tile):
    """Sums the pixels two by two, as tensor cores hand them to one thread. That halves a running sum's registers."""
    return tl.sum(tl.reshape(tile, (tile.shape[0] // 16, 2, 8, tile.shape[1])), 1)


@triton.jit
def _load_readers(stem, pointers, mask, row, S: tl.constexpr):
    return tl.load(pointers + tl.cast(row * stem.result_width, tl.int64) * S.channels, mask, 0.0)


@kernel
def stem_reduce_backward(
    stem, grad_output, gates, grad_gated, filter_sums, gate_sums, norm_sums, bands: tl.int32, S: tl.constexpr
):
    """Writes the gated features' gradient d, channels-last, and sums for the reduction, the gates and the fusion.

    A program takes the even columns of a strip, or the odd ones, two rows at a step, and a slice of the channels. A
    column is read by the result's pixel over it and, if it is odd, by the next: those two "readers" lie side by side.
    The two programs of a strip share a 9×C×C row of `filter_sums`. Each has a row of `gate_sums`, and a 4×C row of
    `norm_sums`: Σ d·s·u, Σ d·s, Σ s·u and Σ s, where u is the normalised fusion and s is SiLU's derivative there.
    """
    slices: tl.constexpr = (S.channels + S.slice_block - 1) // S.slice_block
    part, channel = tl.program_id(0) // slices, tl.program_id(0) % slices * S.slice_block + tl.arange(0, S.slice_block)
    image, left, start, stop = band_of(part // 2, bands, stem.result_width, stem.result_height, S)
    odd, has_channel = part % 2, channel < S.channels
    strip = strip_at(stem, image, 2 * left + odd, S, 2)
    layers = load_layers(stem, channel, S)
    norm = layers.fusion_norm

    reader = tl.arange(0, 2 * S.channel_block) // S.channel_block
    output = tl.arange(0, 2 * S.channel_block) % S.channel_block
    reads, tap = (reader <= odd) & (output < S.channels), 1 + odd - 2 * reader
    reduce = stem.reduce + (tap * S.channel_block + output)[:, None] * S.channel_block + channel[None, :]
    step: tl.constexpr = 3 * S.channel_block * S.channel_block
    weights = Filters(
        tl.load(reduce, reads[:, None], 0.0),
        tl.load(reduce + step, reads[:, None], 0.0),
        tl.load(reduce + 2 * step, reads[:, None], 0.0),
    )
    readers = left + tl.arange(0, S.pixels)[:, None] + reader[None, :]
    is_read = strip.valid[:, None] & reads[None, :] & (readers < stem.result_width)
    grad_output += (image * stem.result_height * stem.result_width + readers) * S.channels + output[None, :]
    grad_gated += (image * stem.height * stem.width + strip.x[:, None]) * S.channels + channel[None, :]
    mask = strip.valid[:, None] & has_channel[None, :]

    top = tl.zeros((2 * S.channel_block, S.slice_block), tl.float32)
    middle, bottom = top, top
    grad_weight = _paired(tl.zeros((S.pixels, S.slice_block), tl.float32))
    grad_bias, unit_weight, unit_bias = grad_weight, grad_weight, grad_weight
    above, here = windows(fetch_row(stem, strip, 2 * start - 1), S), windows(fetch_row(stem, strip, 2 * start), S)
    fetched = fetch_row(stem, strip, 2 * start + 1)
    for row in tl.range(start, stop, num_stages=S.stages):
        over = _load_readers(stem, grad_output, is_read, row, S)
        for lower in tl.static_range(2):
            y = 2 * row + lower
            below, fetched = windows(fetched, S), fetch_row(stem, strip, y + 2)
            fused = fuse(above, here, below, layers, stem, S)
            features, derivative = norm_silu(fused, norm, stem)
            derivative = tl.where(strip.valid[:, None] & (y < stem.height), derivative, 0.0)
            if lower:
                features = tl.where(y < stem.height, features, 0.0)
                grad = product(over, weights.bottom, None, stem, S)
                bottom = _pixel_product(over, features, bottom, stem, S)
                # Triton fetches this row ahead only if it goes through a `where` on its way to the two products.
                under = _load_readers(stem, grad_output, is_read, tl.minimum(row + 1, stem.result_height - 1), S)
                under = tl.where(row + 1 < stem.result_height, under, 0.0)
                grad = product(under, weights.top, grad, stem, S)
                top = _pixel_product(under, features, top, stem, S)
            else:
                grad = product(over, weights.middle, None, stem, S)
                middle = _pixel_product(over, features, middle, stem, S)
            tl.store(grad_gated + tl.cast(y * stem.width, tl.int64) * S.channels, grad, mask & (y < stem.height))
            weighted = derivative * fused
            grad_weight += _paired(grad * weighted)
            grad_bias += _paired(grad * derivative)
            unit_weight += _paired(weighted)
            unit_bias += _paired(derivative)
            above, here = here, below

    part = part.to(tl.int64)
    gate = tl.load(gates + image * S.channels + channel, has_channel, 0.0)[None, :]
    filter_sums += ((part // 2 * 9 + tap) * S.channels + output)[:, None] * S.channels + channel[None, :]
    by_row, grad_gate = (top, middle, bottom), tl.zeros(weights.top.shape, tl.float32)
    for index in tl.static_range(3):
        tl.store(
            filter_sums + index * 3 * S.channels * S.channels,
            by_row[index] * gate,
            reads[:, None] & has_channel[None, :],
        )
        grad_gate += by_row[index] * tl.load(reduce + index * step, reads[:, None], 0.0)
    tl.store(gate_sums + part * S.channels + channel, tl.sum(grad_gate, 0), has_channel)
    mean, inverse_std = norm.mean[None, :], norm.inverse_std[None, :]
    sums = (
        (grad_weight - mean * grad_bias) * inverse_std * gate,
        grad_bias * gate,
        (unit_weight - mean * unit_bias) * inverse_std,
        unit_bias,
    )
    for index in tl.static_range(4):
        total = tl.sum(tl.sum(sums[index], 0), 0)
        tl.store(norm_sums + (part * 4 + index) * S.channels + channel, total, has_channel)


@triton.jit
def _batch_term(grad_means, terms, channel, COUNT: tl.constexpr, S: tl.constexpr):
    """What batch statistics take from the gradient of a BatchNorm's input, as a factor of that input and a constant."""
    factor = load_row(grad_means, channel, COUNT) * terms.inverse_std * terms.scale
    constant = load_row(grad_means + S.norms, channel, COUNT) * terms.scale - terms.mean * factor
    return factor[None, :], constant[None, :]


@triton.jit
def _side_by_side(left, right):
    pair = tl.where(
        tl.arange(0, 2)[None, :, None] == 0,
        tl.reshape(left, (left.shape[0], 1, left.shape[1])),
        tl.reshape(right, (left.shape[0], 1, left.shape[1])),
    )
    return tl.reshape(pair, (left.shape[0], 2 * left.shape[1]))


@triton.jit
def _add_window_products(total, above, here, below, values, stem, S: tl.constexpr):
    return Filters(
        _pixel_product(values, above, total.top, stem, S),
        _pixel_product(values, here, total.middle, stem, S),
        _pixel_product(values, below, total.bottom, stem, S),
    )


@kernel
def stem_branch_backward(
    stem, grad_gated, gates, offsets, grad_means, partials, grad_hidden, bands: tl.int32, S: tl.constexpr
):
    """Writes either a row of `partials`, or the gradient of the branches' convolutions, channels-last.

    With g the gradient of the branches' BatchNorms, t their centred input and p a place in the image's windows, a row
    has the mix's gradient, C×hidden_block, and then Σ p·g beside Σ p·t for each p of three windows. The windows' ones
    give Σ g. The spare column of t holds ones too, which gives Σ p.
    """
    image, left, start, stop = band_of(tl.program_id(0), bands, stem.width, stem.height, S)
    channel, k = tl.arange(0, S.channel_block), tl.arange(0, S.hidden_block)
    strip, layers = strip_at(stem, image, left, S), load_layers(stem, channel, S)
    hidden_norm, fusion_norm, valid = layers.hidden_norm, layers.fusion_norm, strip.valid[:, None]
    centres = tl.where(k == S.hidden, -1.0, hidden_norm.mean)[None, :]
    # The fusion's BatchNorm scales its gradient, which is folded into the terms that make it.
    gate = load_row(gates + image * S.channels, channel, S.channels) * fusion_norm.scale
    offset = tl.zeros_like(gate)
    if offsets is not None:
        offset = load_row(offsets + image * S.channels, channel, S.channels) * fusion_norm.scale
    factor, constant = _batch_term(grad_means + S.hidden, fusion_norm, channel, S.channels, S)
    pixel = image * stem.height * stem.width + strip.x[:, None]
    grad_gated += pixel * S.channels + channel[None, :]
    mask = valid & (channel < S.channels)[None, :]

    grad_mix = tl.zeros((S.channel_block, S.hidden_block), tl.float32)
    zeros = tl.zeros((2 * S.hidden_block, WINDOW), tl.float32)
    by_grad = Filters(zeros, zeros, zeros)
    above, here = windows(fetch_row(stem, strip, start - 1), S), windows(fetch_row(stem, strip, start), S)
    fetched = fetch_row(stem, strip, start + 1)
    fetched_grad = tl.load(grad_gated + tl.cast(start * stem.width, tl.int64) * S.channels, mask, 0.0)
    for y in range(start, stop):
        row = tl.cast(y * stem.width, tl.int64)
        below, fetched = windows(fetched, S), fetch_row(stem, strip, y + 2)
        grad_features = fetched_grad * gate[None, :] + offset[None, :]
        fetched_grad = tl.load(grad_gated + (row + stem.width) * S.channels, mask & (y + 1 < stop), 0.0)
        convolved = convolve(above, here, below, layers.filters, stem, S)
        hidden = norm_silu(convolved, hidden_norm, stem)
        fused = product(hidden.value, layers.mix, None, stem, S)
        grad_fused = grad_features * norm_silu(fused, fusion_norm, stem).derivative - (fused * factor + constant)
        grad_fused = tl.where(valid, grad_fused, 0.0)
        grad = product(grad_fused, tl.trans(layers.mix), None, stem, S) * hidden.derivative
        if grad_hidden is None:
            grad_mix = _pixel_product(grad_fused, hidden.value, grad_mix, stem, S)
            both = _side_by_side(grad, convolved - centres)
            by_grad = _add_window_products(by_grad, above, here, below, both, stem, S)
        else:
            hidden_factor, hidden_constant = _batch_term(grad_means, hidden_norm, k, S.hidden, S)
            grad = grad * hidden_norm.scale[None, :] - (convolved * hidden_factor + hidden_constant)
            tl.store(grad_hidden + (pixel + row) * S.hidden + k[None, :], grad, valid & (k < S.hidden)[None, :])
        above, here = here, below

    if grad_hidden is None:
        partials += tl.program_id(0).to(tl.int64) * ((S.channels + 6 * WINDOW) * S.hidden_block)
        tl.store(partials + channel[:, None] * S.hidden_block + k[None, :], grad_mix, (channel < S.channels)[:, None])
        partials += tl.arange(0, 2 * S.hidden_block)[:, None] + S.channels * S.hidden_block
        for index in tl.static_range(3):
            tl.store(partials + (tl.arange(0, WINDOW) + index * WINDOW)[None, :] * (2 * S.hidden_block), by_grad[index])
