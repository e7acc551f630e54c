"""YOLO11's self-attention, with a running softmax in base 2. A program takes a run of one head's queries."""

import triton.language as tl
from torch import Tensor

from steelblocks.layout import pitched
from steelblocks.ops.head_attention import WIDTHS, empty_values

from .dot import dot, matmul_precision
from .launch import cdiv, kernel

_, _KEY, _VALUE = map(tl.constexpr, WIDTHS)
_SCALE = tl.constexpr(_KEY.value**-0.5 * 1.4426950408889634)
QUERIES = 64


@kernel
def _head_attention(
    result,
    values_copy,
    qkv,
    PITCH: tl.constexpr,
    length: tl.int32,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    runs, head, run = tl.cdiv(length, QUERIES), tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    first, position = (run // runs).to(tl.int64) * length, run % runs * QUERIES + tl.arange(0, QUERIES)[:, None]
    qkv += first * PITCH + head * (2 * _KEY + _VALUE)
    key_channel, value_channel = tl.arange(0, _KEY)[None, :], tl.arange(0, _VALUE)[None, :]
    own, valid = qkv + position.to(tl.int64) * PITCH, position < length

    queries, own_values = tl.load(own + key_channel, valid, 0.0), tl.load(own + 2 * _KEY + value_channel, valid)
    running_max = tl.full((QUERIES,), -float("inf"), tl.float32)
    running_sum = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, _VALUE), tl.float32)
    for start in range(0, length, KEYS):
        key_position = start + tl.arange(0, KEYS)
        rows = qkv + tl.minimum(key_position, length - 1).to(tl.int64)[:, None] * PITCH
        logits = dot(queries, tl.trans(tl.load(rows + _KEY + key_channel)), None, DTYPE, PRECISION) * _SCALE
        logits = tl.where(key_position[None, :] < length, logits, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(weights, 1)
        total = dot(weights, tl.load(rows + 2 * _KEY + value_channel), total * rescale[:, None], DTYPE, PRECISION)
        running_max = new_max
    offsets = ((first + position) * HEADS + head) * _VALUE + value_channel
    tl.store(result + offsets, total / running_sum[:, None], valid)
    tl.store(values_copy + offsets, own_values, valid)


def forward(x: Tensor) -> list[Tensor]:
    images, channels, height, width = x.shape
    heads, length, results = channels // sum(WIDTHS), height * width, [empty_values(x), empty_values(x)]
    _head_attention[(images * heads * cdiv(length, QUERIES),)](
        *results,
        *pitched(x),
        length=length,
        HEADS=heads,
        QUERIES=QUERIES,
        KEYS=128 // x.element_size(),
        PRECISION=matmul_precision(),
        num_warps=4,
        num_stages=3,
    )
    return results
