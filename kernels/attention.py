"""Self-attention with heads 4 wide, on tensor cores, with a running softmax in base 2 and no stored matrix.

A product needs 16 channels, so a program takes four heads at once. Each row of its query tile is one head of one
position, with zeros in the other heads' channels; the keys and values are then plain 16-channel tiles. Backward is a
launch over the queries and a launch over the keys, so that nothing is added atomically.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.attention import saved_shape

from .dot import dot, matmul_precision
from .launch import cdiv
from .pixels import sized_jit

_SCALE = tl.constexpr(0.5 * 1.4426950408889634)
_QUERIES, _KEYS = 32, 64


@triton.jit
def _share(length, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's image, the first of its 16 channels, and its first position."""
    groups: tl.constexpr = (CHANNELS + 15) // 16
    tiles = (length + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    return (program // tiles // groups).to(tl.int64), program // tiles % groups * 16, program % tiles * BLOCK


@triton.jit
def _query_rows(image, group, first, length, CHANNELS: tl.constexpr, QUERIES: tl.constexpr):
    """Each row's pixel, its head's number in the batch, its position, whether it exists, and its own channels."""
    row = tl.arange(0, 4 * QUERIES)
    position, head = first + row // 4, group // 4 + row % 4
    exists = (position < length) & (head < CHANNELS // 4)
    own = exists[:, None] & (tl.arange(0, 16)[None, :] // 4 == (row % 4)[:, None])
    return image * length + position, image * (CHANNELS // 4) + head, position, exists, own


@triton.jit
def _read_queries(source, PITCH: tl.constexpr, pixel, channel, exists, own, CHANNELS: tl.constexpr):
    inside = exists[:, None] & (channel < CHANNELS)[None, :]
    values = tl.load(source + pixel[:, None] * PITCH + channel[None, :], inside, 0.0)
    return tl.where(own, values, tl.zeros_like(values))


@triton.jit
def _keys_and_values(qkv, PITCH: tl.constexpr, image, position, channel, length, CHANNELS: tl.constexpr):
    inside = (position < length)[:, None] & (channel < CHANNELS)[None, :]
    keys = qkv + (image * length + position)[:, None] * PITCH + CHANNELS + channel[None, :]
    return tl.load(keys, inside, 0.0), tl.load(keys + CHANNELS, inside, 0.0)


@triton.jit
def _saved_outputs(saved, head, position, length):
    return saved + (head[:, None] * 5 + tl.arange(0, 16)[None, :] % 4) * length + position[:, None]


@sized_jit
def _attention_forward(
    qkv,
    PITCH: tl.constexpr,
    result,
    saved,
    length,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    image, group, first = _share(length, CHANNELS, QUERIES)
    channel = group + tl.arange(0, 16)
    pixel, head, position, exists, own = _query_rows(image, group, first, length, CHANNELS, QUERIES)
    queries = _read_queries(qkv, PITCH, pixel, channel, exists, own, CHANNELS)
    ceiling = tl.full((4 * QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((4 * QUERIES,), tl.float32)
    mixed = tl.zeros((4 * QUERIES, 16), tl.float32)
    start = 0
    while start < length:
        source = start + tl.arange(0, KEYS)
        keys, values = _keys_and_values(qkv, PITCH, image, source, channel, length, CHANNELS)
        absent = tl.where(source < length, 0.0, -float("inf"))
        logits = dot(queries, tl.trans(keys), None, DTYPE, PRECISION) * _SCALE + absent[None, :]
        raised = tl.maximum(ceiling, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - raised[:, None]), tl.exp2(ceiling - raised)
        total = total * decay + tl.sum(weights, 1)
        mixed = dot(weights, values, mixed * decay[:, None], DTYPE, PRECISION)
        ceiling = raised
        start += KEYS
    mixed /= total[:, None]
    tl.store(result + pixel[:, None] * CHANNELS + channel[None, :], mixed, own)
    tl.store(_saved_outputs(saved, head, position, length), mixed, own)
    tl.store(saved + (head * 5 + 4) * length + position, ceiling + tl.log2(total), exists)


@sized_jit
def _attention_query_grads(
    qkv,
    PITCH: tl.constexpr,
    grad,
    GRAD_PITCH: tl.constexpr,
    saved,
    expectations,
    grad_qkv,
    length,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Also writes each row's Σ gradient·output, which the keys' launch needs."""
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    image, group, first = _share(length, CHANNELS, QUERIES)
    channel = group + tl.arange(0, 16)
    pixel, head, position, exists, own = _query_rows(image, group, first, length, CHANNELS, QUERIES)
    queries = _read_queries(qkv, PITCH, pixel, channel, exists, own, CHANNELS)
    above = _read_queries(grad, GRAD_PITCH, pixel, channel, exists, own, CHANNELS)
    expected = tl.sum(above.to(tl.float32) * tl.load(_saved_outputs(saved, head, position, length), own, 0.0), 1)
    tl.store(expectations + head * length + position, expected, exists)
    log_total = tl.load(saved + (head * 5 + 4) * length + position, exists, 0.0)
    total = tl.zeros((4 * QUERIES, 16), tl.float32)
    start = 0
    while start < length:
        source = start + tl.arange(0, KEYS)
        keys, values = _keys_and_values(qkv, PITCH, image, source, channel, length, CHANNELS)
        logits = dot(queries, tl.trans(keys), None, DTYPE, PRECISION) * _SCALE - log_total[:, None]
        weights = tl.where((source < length)[None, :], tl.exp2(logits), 0.0)
        grad_logits = weights * (dot(above, tl.trans(values), None, DTYPE, PRECISION) - expected[:, None])
        total = dot(grad_logits, keys, total, DTYPE, PRECISION)
        start += KEYS
    tl.store(grad_qkv + pixel[:, None] * (3 * CHANNELS) + channel[None, :], 0.5 * total, own)


@sized_jit
def _attention_key_grads(
    qkv,
    PITCH: tl.constexpr,
    grad,
    GRAD_PITCH: tl.constexpr,
    saved,
    expectations,
    grad_qkv,
    length,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A row that does not exist has a zero gradient and adds nothing; a key that does not exist is not stored."""
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    image, group, first = _share(length, CHANNELS, KEYS)
    channel, source = group + tl.arange(0, 16), first + tl.arange(0, KEYS)
    keys, values = _keys_and_values(qkv, PITCH, image, source, channel, length, CHANNELS)
    grad_keys = tl.zeros((KEYS, 16), tl.float32)
    grad_values = tl.zeros((KEYS, 16), tl.float32)
    start = 0
    while start < length:
        pixel, head, position, exists, own = _query_rows(image, group, start, length, CHANNELS, QUERIES)
        queries = _read_queries(qkv, PITCH, pixel, channel, exists, own, CHANNELS)
        above = _read_queries(grad, GRAD_PITCH, pixel, channel, exists, own, CHANNELS)
        log_total = tl.load(saved + (head * 5 + 4) * length + position, exists, 0.0)
        expected = tl.load(expectations + head * length + position, exists, 0.0)
        weights = tl.exp2(dot(keys, tl.trans(queries), None, DTYPE, PRECISION) * _SCALE - log_total[None, :])
        grad_values = dot(weights, above, grad_values, DTYPE, PRECISION)
        grad_logits = weights * (dot(values, tl.trans(above), None, DTYPE, PRECISION) - expected[None, :])
        grad_keys = dot(grad_logits, queries, grad_keys, DTYPE, PRECISION)
        start += QUERIES
    inside = (source < length)[:, None] & (channel < CHANNELS)[None, :]
    target = grad_qkv + (image * length + source)[:, None] * (3 * CHANNELS) + CHANNELS + channel[None, :]
    tl.store(target, 0.5 * grad_keys, inside)
    tl.store(target + CHANNELS, grad_values, inside)


def _grid(qkv: Tensor, block: int) -> tuple[int]:
    n, channels, height, width = qkv.shape
    return (n * cdiv(channels // 3, 16) * cdiv(height * width, block),)


def forward(qkv: Tensor) -> list[Tensor]:
    n, channels, height, width = qkv.shape
    result = empty_pixels(qkv, n, channels // 3, height, width)
    saved = qkv.new_empty(saved_shape(qkv), dtype=torch.float32)
    sizes = height * width, channels // 3, _QUERIES, _KEYS // 2 if qkv.element_size() == 4 else _KEYS
    _attention_forward[_grid(qkv, _QUERIES)](*pitched(qkv), result, saved, *sizes, matmul_precision())
    return [result, saved]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], qkv: Tensor) -> list[Tensor | None]:
    saved, grad_qkv = extras[0].contiguous(), empty_pixels(qkv, *qkv.shape)
    n, heads, _, length = saved.shape
    arguments = *pitched(qkv), *pitched(grad), saved, saved.new_empty((n, heads, length)), grad_qkv, length, 4 * heads
    narrow = 2 if qkv.element_size() == 4 else 1
    _attention_query_grads[_grid(qkv, _QUERIES)](*arguments, _QUERIES, _KEYS // 2 // narrow, matmul_precision())
    _attention_key_grads[_grid(qkv, _KEYS)](*arguments, _QUERIES // 2 // narrow, _KEYS, matmul_precision())
    return [grad_qkv]
