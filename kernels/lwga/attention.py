"""Self-attention with heads 4 wide, on tensor cores, with an online softmax and no stored matrix.

A product needs 16 channels, so a program takes four heads at once. Each row of its query tile is one head of one
position, with zeros in the other heads' channels; the keys and values are then plain 16-channel tiles. Backward is a
launch over the queries and a launch over the keys, so that nothing is added atomically.

A score's last bit can be worth far more than 1. So all three kernels work it out alike, as queries × keys with as
many keys in a tile, and take the row's maximum from it before anything is rounded again. That maximum is the fifth
saved value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.lwga.attention import saved_shape

from ..dot import dot, matmul_precision
from ..launch import cdiv, kernel
from ..neighbours import dense
from ..tiles import Place, flat_view, pointers_to, store

_SCALE = tl.constexpr(0.5)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)  # not −∞, which a whole tile of scores may overflow to


class _Blocks(NamedTuple):
    """A kernel's `BLOCKS`, which is compiled in."""

    channels: int  # of the queries
    queries: int  # positions in a tile
    keys: int
    precision: tl.constexpr


class _Share(NamedTuple):
    image: Any
    channel: Any
    first_head: Any
    start: Any  # its first position


class _Rows(NamedTuple):
    """A tile of queries."""

    place: Any  # of all 16 channels
    own: Any  # which of them are the row's head's
    head: Any  # counted through the batch
    position: Any


@triton.jit
def _share(length, CHANNELS: tl.constexpr, POSITIONS: tl.constexpr):
    GROUPS: tl.constexpr = (CHANNELS + 15) // 16
    tiles, program = tl.cdiv(length, POSITIONS), tl.program_id(0)
    group = program // tiles % GROUPS
    image = (program // tiles // GROUPS).to(tl.int64)
    return _Share(image, 16 * group + tl.arange(0, 16), 4 * group, program % tiles * POSITIONS)


@triton.jit
def _place(share, position, valid, length, CHANNELS: tl.constexpr):
    mask = valid[:, None] & (share.channel < CHANNELS)[None, :]
    return Place(0, share.image * length + position, share.channel, valid, mask)


@triton.jit
def _query_rows(share, start, length, BLOCKS: tl.constexpr):
    row = tl.arange(0, 4 * BLOCKS.queries)
    position, head = start + row // 4, share.first_head + row % 4
    place = _place(share, position, (position < length) & (head < BLOCKS.channels // 4), length, BLOCKS.channels)
    own = place.valid[:, None] & (tl.arange(0, 16)[None, :] // 4 == (row % 4)[:, None])
    return _Rows(place, own, share.image * (BLOCKS.channels // 4) + head, position)


@triton.jit
def _key_place(share, start, length, BLOCKS: tl.constexpr):
    position = start + tl.arange(0, BLOCKS.keys)
    return _place(share, position, position < length, length, BLOCKS.channels)


@triton.jit
def _load_rows(view, rows):
    values = tl.load(pointers_to(view, rows.place), rows.place.mask, 0.0)
    return tl.where(rows.own, values, tl.zeros_like(values))


@triton.jit
def _scaled_queries(qkv, rows):
    """Scaled before the product, as in the reference, so that a score overflows no sooner than there."""
    queries = _load_rows(qkv, rows)
    return (queries * _SCALE).to(queries.dtype)


@triton.jit
def _keys_and_values(qkv, place, CHANNELS: tl.constexpr):
    keys = pointers_to(qkv, place) + CHANNELS
    return tl.load(keys, place.mask, 0.0), tl.load(keys + CHANNELS, place.mask, 0.0)


@triton.jit
def _per_row(planes, rows, length, PLANE: tl.constexpr, PLANES: tl.constexpr):
    """Pointers into an N×heads×PLANES×positions tensor."""
    return planes + (rows.head * PLANES + PLANE) * length + rows.position


@triton.jit
def _saved_outputs(saved, rows, length):
    return _per_row(saved, rows, length, 0, 5)[:, None] + tl.arange(0, 16)[None, :] % 4 * length.to(tl.int64)


@triton.jit
def _pair_products(of_queries, of_keys, PRECISION: tl.constexpr):
    return dot(of_queries, tl.trans(of_keys), None, of_keys.dtype, PRECISION)


@triton.jit
def _scores(queries, keys, key_place, PRECISION: tl.constexpr):
    """−∞ for a key past the end."""
    return _pair_products(queries, keys, PRECISION) + tl.where(key_place.valid, 0.0, -float("inf"))[None, :]


@kernel
def _attention_forward(qkv, result, saved, headroom, length: tl.int32, BLOCKS: tl.constexpr):
    """`headroom` is a power of two, at most 1/length, that keeps sums of huge values finite. fp16 needs none."""
    share = _share(length, BLOCKS.channels, BLOCKS.queries)
    rows = _query_rows(share, share.start, length, BLOCKS)
    queries = _scaled_queries(qkv, rows)
    running_max = tl.full(rows.position.shape, _LOWEST, tl.float32)
    total, output = tl.zeros_like(running_max), tl.zeros(queries.shape, tl.float32)
    for start in range(0, length, BLOCKS.keys):
        place = _key_place(share, start, length, BLOCKS)
        keys, values = _keys_and_values(qkv, place, BLOCKS.channels)
        scores = _scores(queries, keys, place, BLOCKS.precision)
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights = tl.exp2((scores - new_max[:, None]) * _LOG2_E)
        rescale = tl.exp2((running_max - new_max) * _LOG2_E)
        total = total * rescale + tl.sum(weights, 1)
        if values.dtype != tl.float16:
            weights *= headroom
        output = dot(weights, values, output * rescale[:, None], values.dtype, BLOCKS.precision)
        running_max = new_max
    if queries.dtype != tl.float16:
        total *= headroom
    output /= total[:, None]
    tl.store(pointers_to(dense(result, BLOCKS.channels), rows.place), output, rows.own)
    tl.store(_saved_outputs(saved, rows, length), output, rows.own)
    tl.store(_per_row(saved, rows, length, 4, 5), running_max, rows.place.valid)


@kernel
def _attention_query_grads(qkv, grad_output, saved, row_terms, grad_qkv, length: tl.int32, BLOCKS: tl.constexpr):
    """Also writes two `row_terms` for the keys' launch: log₂ of the softmax's denominator, and delta.

    Delta is the mean of the weights' gradients, weighted by the weights. grad_output · output estimates it, but where
    one key has all the weight it must cancel that key's gradient exactly, so the estimate's error is summed too.
    """
    share = _share(length, BLOCKS.channels, BLOCKS.queries)
    rows = _query_rows(share, share.start, length, BLOCKS)
    queries, grads = _scaled_queries(qkv, rows), _load_rows(grad_output, rows)
    estimate = tl.sum(grads.to(tl.float32) * tl.load(_saved_outputs(saved, rows, length), rows.own, 0.0), 1)
    row_max = tl.load(_per_row(saved, rows, length, 4, 5), rows.place.valid, 0.0)
    total, error = tl.zeros_like(row_max), tl.zeros_like(row_max)
    grad_queries, weighted_keys = tl.zeros(queries.shape, tl.float32), tl.zeros(queries.shape, tl.float32)
    for start in range(0, length, BLOCKS.keys):
        place = _key_place(share, start, length, BLOCKS)
        keys, values = _keys_and_values(qkv, place, BLOCKS.channels)
        weights = tl.exp2((_scores(queries, keys, place, BLOCKS.precision) - row_max[:, None]) * _LOG2_E)
        grad_logits = weights * (_pair_products(grads, values, BLOCKS.precision) - estimate[:, None])
        total += tl.sum(weights, 1)
        error += tl.sum(grad_logits, 1)
        grad_queries = dot(grad_logits, keys, grad_queries, keys.dtype, BLOCKS.precision)
        weighted_keys = dot(weights, keys, weighted_keys, keys.dtype, BLOCKS.precision)
    error /= total
    grad_queries = (grad_queries - error[:, None] * weighted_keys) / total[:, None] * _SCALE
    grad_queries = tl.where((total == 1)[:, None], 0.0, grad_queries)  # one key has it all, so this is only rounding
    tl.store(pointers_to(dense(grad_qkv, 3 * BLOCKS.channels), rows.place), grad_queries, rows.own)
    tl.store(_per_row(row_terms, rows, length, 0, 2), tl.log2(total), rows.place.valid)
    tl.store(_per_row(row_terms, rows, length, 1, 2), estimate + error, rows.place.valid)


@kernel
def _attention_key_grads(qkv, grad_output, saved, row_terms, grad_qkv, length: tl.int32, BLOCKS: tl.constexpr):
    """A row that does not exist has a zero gradient and adds nothing; a key that does not exist is not stored."""
    CHANNELS: tl.constexpr = BLOCKS.channels
    share = _share(length, CHANNELS, BLOCKS.keys)
    place = _key_place(share, share.start, length, BLOCKS)
    keys, values = _keys_and_values(qkv, place, CHANNELS)
    grad_keys, grad_values = tl.zeros(keys.shape, tl.float32), tl.zeros(keys.shape, tl.float32)
    for start in range(0, length, BLOCKS.queries):
        rows = _query_rows(share, start, length, BLOCKS)
        queries, grads = _scaled_queries(qkv, rows), _load_rows(grad_output, rows)
        row_max = tl.load(_per_row(saved, rows, length, 4, 5), rows.place.valid, 0.0)[:, None]
        log_total = tl.load(_per_row(row_terms, rows, length, 0, 2), rows.place.valid, 0.0)[:, None]
        delta = tl.load(_per_row(row_terms, rows, length, 1, 2), rows.place.valid, 0.0)[:, None]
        scores = _pair_products(queries, keys, BLOCKS.precision)
        weights = tl.exp2((scores - row_max) * _LOG2_E - log_total)
        grad_values = dot(tl.trans(weights.to(keys.dtype)), grads, grad_values, keys.dtype, BLOCKS.precision)
        grad_logits = weights * (_pair_products(grads, values, BLOCKS.precision) - delta)
        grad_keys = dot(tl.trans(grad_logits.to(keys.dtype)), queries, grad_keys, keys.dtype, BLOCKS.precision)
    store(dense(grad_qkv + CHANNELS, 3 * CHANNELS), place, grad_keys)
    store(dense(grad_qkv + 2 * CHANNELS, 3 * CHANNELS), place, grad_values)


def _launch(kernel: Any, qkv: Tensor, *arguments: Any, queries: int, by_key: bool = False) -> None:
    n, channels, height, width = qkv.shape
    blocks = _Blocks(channels // 3, queries, 128 // qkv.element_size(), tl.constexpr(matmul_precision()))
    programs = n * cdiv(blocks.channels, 16) * cdiv(height * width, blocks.keys if by_key else queries)
    kernel[(programs,)](flat_view(qkv), *arguments, height * width, blocks)


def forward(qkv: Tensor) -> list[Tensor]:
    n, channels, height, width = qkv.shape
    result = empty_pixels(qkv, n, channels // 3, height, width)
    saved = qkv.new_empty(saved_shape(qkv), dtype=torch.float32)
    _launch(_attention_forward, qkv, result, saved, 0.5 ** (height * width).bit_length(), queries=32)
    return [result, saved]


def backward(grad_output: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], qkv: Tensor) -> list[Tensor | None]:
    saved, grad_qkv, qkv = extras[0], empty_pixels(qkv, *qkv.shape), pitched(qkv)[0]
    n, heads, _, length = saved.shape
    arguments = flat_view(grad_output), saved, saved.new_empty((n, heads, 2, length)), grad_qkv
    _launch(_attention_query_grads, qkv, *arguments, queries=16)
    _launch(_attention_key_grads, qkv, *arguments, queries=16, by_key=True)
    return [grad_qkv]
