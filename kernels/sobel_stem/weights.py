"""The Sobel stem's small launches, which read its parameters where they lie and write their gradients alike.

They pack, in the image's dtype and padded with zeros to whole blocks:

    filters  3 × WINDOW × hidden   Sobel's kernels beside the texture's
    mix      hidden × channels     the fusion, with the edge branch's 1×1 convolution merged into it
    reduce   9 × outputs × inputs  the stride-2 filter

`terms`, `statistics` and `grad_means` are fp32, with a column for each BatchNorm channel, norm after norm. Their rows
are the fields of `Terms`; the mean and the variance; and the means of g·x̂ and g, or zeros on running statistics.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..batch_norm import load_statistics, terms_of
from ..dot import rounded
from ..launch import kernel
from ..statistics import merge_moments, merge_sums
from .strips import WINDOW, load_terms, window_taps

NORM_BLOCK = tl.constexpr(8)  # the channels of a BatchNorm that a program takes
FILTER_BLOCK = tl.constexpr(32)  # the values of the stride-2 filter's gradient that a program takes
_EDGE_BLOCK = tl.constexpr(8)


class Strided(NamedTuple):
    """A convolution's weight, or its gradient."""

    pointer: Tensor
    output_stride: int
    input_stride: int
    row_stride: int
    column_stride: int


class Convolutions(NamedTuple):
    edge_mix: Strided
    texture: Strided
    fusion: Strided
    reduce: Strided


class PerNorm(NamedTuple):
    """Something for each BatchNorm. The last is there only if it is folded into the result."""

    edges: Any
    texture: Any
    fusion: Any
    reduce: Any = None


class NormGrads(NamedTuple):
    weight: Tensor
    bias: Tensor
    uses_batch: tl.constexpr


@triton.jit
def _at(weight, output, input, row=0, column=0):
    at = weight.pointer + output * weight.output_stride + input * weight.input_stride
    return at + row * weight.row_stride + column * weight.column_stride


@triton.jit
def _read(pointers, mask):
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _prepare_norm(stem, norm, moments, parts, statistics, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr):
    """Fills this program's columns of the tables. A norm on batch statistics waits for its `moments`."""
    if (norm.mean is None) != (moments is None):
        channel = tl.program_id(0) * NORM_BLOCK + tl.arange(0, NORM_BLOCK)
        if moments is None:
            found = load_statistics(norm.mean, norm.variance, channel, COUNT)
        elif S.hidden > FIRST:
            found = merge_moments(moments, parts, channel + FIRST, S.hidden)
        else:
            found = merge_moments(moments, parts, channel, S.channels)
        tl.store(statistics + FIRST + channel, found.mean, channel < COUNT)
        tl.store(statistics + S.norms + FIRST + channel, found.variance, channel < COUNT)
        terms = terms_of(norm, found, channel, COUNT)
        for row in tl.static_range(4):
            tl.store(stem.terms + row * S.norms + FIRST + channel, terms[row], channel < COUNT)


@kernel
def stem_batch_norms(stem, norms, moments, statistics, parts: tl.int32, OF_FUSION: tl.constexpr, S: tl.constexpr):
    """From the moments of the fused channels, or of the hidden ones. Axis 1 of the grid parts the two branches."""
    if OF_FUSION:
        _prepare_norm(stem, norms.fusion, moments, parts, statistics, S.hidden, S.channels, S)
    elif tl.program_id(1) == 0:
        _prepare_norm(stem, norms.edges, moments, parts, statistics, 0, S.edges, S)
    else:
        _prepare_norm(stem, norms.texture, moments, parts, statistics, S.edges, S.channels // 2, S)


@triton.jit
def _pack_filter(stem, texture, k, S: tl.constexpr):
    channel, column = window_taps()
    exists = (channel < S.in_channels) & (column < 3)
    for row in tl.static_range(3):
        dy, dx = row - 1, column - 1
        sobel = tl.where(k % 2 == 0, dx * (2 - dy * dy), dy * (2 - dx * dx))
        learnt = _read(_at(texture, k - S.edges, channel, row, column), exists & (k >= S.edges) & (k < S.hidden))
        at = stem.filters + (tl.arange(0, WINDOW) + row * WINDOW) * S.hidden_block + k
        tl.store(at, tl.where(exists & (channel == k // 2), sobel.to(tl.float32), learnt), k < S.hidden_block)


@triton.jit
def _pack_mix(stem, weights, output, S: tl.constexpr):
    half: tl.constexpr = S.channels // 2
    j, edge, k = tl.arange(0, S.channel_block // 2), tl.arange(0, _EDGE_BLOCK), tl.arange(0, S.hidden_block)
    from_edges = _read(_at(weights.fusion, output, j), (output < S.channels) & (j < half))
    edge_mix = _read(_at(weights.edge_mix, j[:, None], edge[None, :]), (j < half)[:, None] & (edge < S.edges)[None, :])
    tl.store(stem.mix + edge * S.channel_block + output, tl.sum(from_edges[:, None] * edge_mix, 0), edge < S.edges)
    is_texture = (output < S.channels) & (k >= S.edges) & (k < S.hidden)
    from_texture = _read(_at(weights.fusion, output, k + half - S.edges), is_texture)
    tl.store(stem.mix + k * S.channel_block + output, from_texture, k >= S.edges)


@kernel
def stem_pack(stem, weights, norms, statistics, S: tl.constexpr):
    """A program for each output of a block of channels. It also prepares the norms that bring their own statistics."""
    output = tl.program_id(0)
    _pack_filter(stem, weights.texture, output, S)
    _pack_mix(stem, weights, output, S)
    tap, input = tl.arange(0, 16)[:, None], tl.arange(0, S.channel_block)[None, :]
    values = _read(
        _at(weights.reduce, output, input, tap // 3, tap % 3), (tap < 9) & (output < S.channels) & (input < S.channels)
    )
    tl.store(stem.reduce + (tap * S.channel_block + output) * S.channel_block + input, values, tap < 9)
    _prepare_norm(stem, norms.edges, None, 0, statistics, 0, S.edges, S)
    _prepare_norm(stem, norms.texture, None, 0, statistics, S.edges, S.channels // 2, S)
    _prepare_norm(stem, norms.fusion, None, 0, statistics, S.hidden, S.channels, S)
    if S.norms > S.hidden + S.channels:
        _prepare_norm(stem, norms.reduce, None, 0, statistics, S.hidden + S.channels, S.channels, S)


@triton.jit
def _store_norm_grads(grads, channel, grad_weight, grad_bias, grad_means, count, mask, S: tl.constexpr):
    """`grad_means` points to the norm's first column. Gives the two means."""
    tl.store(grads.weight + channel, grad_weight, mask)
    tl.store(grads.bias + channel, grad_bias, mask)
    mean_product = tl.where(grads.uses_batch, grad_weight / count, 0.0)
    mean_grad = tl.where(grads.uses_batch, grad_bias / count, 0.0)
    tl.store(grad_means + channel, mean_product, mask)
    tl.store(grad_means + S.norms + channel, mean_grad, mask)
    return mean_product, mean_grad


@kernel
def stem_reduce_grads(
    filter_sums,
    norm_sums,
    offsets,
    grad_reduce,
    grad_norm,
    grad_means,
    count,
    parts: tl.int32,
    parts_per_image: tl.int32,
    S: tl.constexpr,
):
    """The gradients of the fusion's BatchNorm and of the stride-2 filter, from the sums of `stem_reduce_backward`."""
    norm_programs: tl.constexpr = (S.channels + NORM_BLOCK - 1) // NORM_BLOCK
    if tl.program_id(0) < norm_programs:
        channel = tl.program_id(0) * NORM_BLOCK + tl.arange(0, NORM_BLOCK)
        grad_weight, grad_bias = tl.zeros((256, NORM_BLOCK), tl.float32), tl.zeros((256, NORM_BLOCK), tl.float32)
        for start in range(0, parts, 256):
            part = start + tl.arange(0, 256)[:, None]
            mask = (part < parts) & (channel < S.channels)[None, :]
            at = norm_sums + part.to(tl.int64) * (4 * S.channels) + channel[None, :]
            grad_weight += _read(at, mask)
            grad_bias += _read(at + S.channels, mask)
            if offsets is not None:
                offset = _read(offsets + (part // parts_per_image).to(tl.int64) * S.channels + channel[None, :], mask)
                grad_weight += offset * _read(at + 2 * S.channels, mask)
                grad_bias += offset * _read(at + 3 * S.channels, mask)
        sums = tl.sum(grad_weight, 0), tl.sum(grad_bias, 0)
        _store_norm_grads(grad_norm, channel, *sums, grad_means + S.hidden, count, channel < S.channels, S)
    else:
        size: tl.constexpr = 9 * S.channels * S.channels
        index = (tl.program_id(0) - norm_programs) * FILTER_BLOCK + tl.arange(0, FILTER_BLOCK)
        tap, output, input = index // (S.channels * S.channels), index // S.channels % S.channels, index % S.channels
        total = merge_sums(filter_sums, parts // 2, size, index, size)
        tl.store(_at(grad_reduce, output, input, tap // 3, tap % 3), total, index < size)


@triton.jit
def _unmerge_mix(grad_mix, weights, grads, j, S: tl.constexpr):
    """The gradients of the fusion's two columns for channel `j` of the branches, and of the edge mix's row for it."""
    half: tl.constexpr = S.channels // 2
    output, edge = tl.arange(0, S.channel_block), tl.arange(0, _EDGE_BLOCK)
    has_output, has_edge = output < S.channels, edge < S.edges
    grad_mix += output * S.hidden_block
    by_edge = _read(grad_mix[:, None] + edge[None, :], has_output[:, None] & has_edge[None, :])
    edge_mix = _read(_at(weights.edge_mix, j, edge), has_edge)
    from_edges = _read(_at(weights.fusion, output, j), has_output)
    tl.store(_at(grads.edge_mix, j, edge), tl.sum(by_edge * from_edges[:, None], 0), has_edge)
    tl.store(_at(grads.fusion, output, j), tl.sum(by_edge * edge_mix[None, :], 1), has_output)
    tl.store(_at(grads.fusion, output, j + half), _read(grad_mix + S.edges + j, has_output), has_output)


@kernel
def stem_branch_grads(stem, sums, weights, grads, grad_norms, grad_means, count, S: tl.constexpr):
    """The other gradients, from the total of `stem_branch_backward`'s rows. A program for each hidden channel."""
    k, tap = tl.program_id(0), tl.arange(0, 4 * WINDOW)
    terms = load_terms(stem, 0, k, S.hidden, S)
    by_tap, has_row = sums + S.channels * S.hidden_block + tap * (2 * S.hidden_block), tap < 3 * WINDOW
    by_grad, by_centred = _read(by_tap + k, has_row), _read(by_tap + S.hidden_block + k, has_row)
    filter = rounded(
        tl.load(stem.filters + tap * S.hidden_block + k, has_row, 0.0), stem.image.dtype.element_ty, S.precision
    )
    # The windows' ones have summed the gradient, and the norm's input is linear in the windows.
    grad_bias = tl.sum(tl.where(tap == WINDOW - 1, by_grad, 0.0))
    grad_weight = (tl.sum(filter * by_grad) - terms.mean * grad_bias) * terms.inverse_std
    if k < S.edges:
        _store_norm_grads(grad_norms.edges, k, grad_weight, grad_bias, grad_means, count, True, S)
    else:
        j = k - S.edges
        mean_product, mean_grad = _store_norm_grads(
            grad_norms.texture, j, grad_weight, grad_bias, grad_means + S.edges, count, True, S
        )
        # BatchNorm's backward pass is linear, so it can follow the sums over the windows.
        by_one = _read(by_tap + S.hidden_block + S.hidden, has_row)
        grad_filter = (by_grad - mean_product * terms.inverse_std * by_centred - mean_grad * by_one) * terms.scale
        channel, column = window_taps(4)
        mask = has_row & (channel < S.in_channels) & (column < 3)
        tl.store(_at(grads.texture, j, channel, tap // WINDOW, column), grad_filter, mask)
        _unmerge_mix(sums, weights, grads, j, S)
