"""YOLO11's self-attention, with a running softmax in base 2. A program takes a run of one head's queries."""

import triton.language as tl
from torch import Tensor

from steelblocks.layout import pitched
from steelblocks.ops.head_attention import WIDTHS, empty_values

from .dot import dot, matmul_precision
from .launch import cdiv, processors
from .pixels import sized_jit

_KEY, _VALUE = tl.constexpr(WIDTHS[1]), tl.constexpr(WIDTHS[2])
_SCALE = tl.constexpr(WIDTHS[1] ** -0.5 * 1.4426950408889634)


@sized_jit
def _head_attention(
    result,
    copied,
    qkv,
    PITCH: tl.constexpr,
    length,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    DTYPE: tl.constexpr = qkv.dtype.element_ty
    runs, head, run = tl.cdiv(length, QUERIES), tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    first, position = (run // runs).to(tl.int64) * length, run % runs * QUERIES + tl.arange(0, QUERIES)[:, None]
    qkv += first * PITCH + head * (2 * _KEY + _VALUE)
    narrow, wide = tl.arange(0, _KEY)[None, :], tl.arange(0, _VALUE)[None, :]
    own, exists = qkv + position.to(tl.int64) * PITCH, position < length

    queries, own_values = tl.load(own + narrow, exists, 0.0), tl.load(own + 2 * _KEY + wide, exists)
    ceiling = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, _VALUE), tl.float32)
    for start in range(0, length, KEYS):
        other = start + tl.arange(0, KEYS)
        rows = qkv + tl.minimum(other, length - 1).to(tl.int64)[:, None] * PITCH
        logits = dot(queries, tl.trans(tl.load(rows + _KEY + narrow)), None, DTYPE, PRECISION) * _SCALE
        logits = tl.where(other[None, :] < length, logits, -float("inf"))
        raised = tl.maximum(ceiling, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - raised[:, None]), tl.exp2(ceiling - raised)
        total = total * decay + tl.sum(weights, 1)
        mixed = dot(weights, tl.load(rows + 2 * _KEY + wide), mixed * decay[:, None], DTYPE, PRECISION)
        ceiling = raised
    place = ((first + position) * HEADS + head) * _VALUE + wide
    tl.store(result + place, mixed / total[:, None], exists)
    tl.store(copied + place, own_values, exists)


def choose_tile(queries: int, element_size: int, processors: int) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages."""
    return 64, 128 // element_size, 4, 3


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    heads, length, results = channels // sum(WIDTHS), height * width, [empty_values(x), empty_values(x)]
    queries, keys, warps, stages = choose_tile(n * heads * length, x.element_size(), processors(x.device))
    _head_attention[(n * heads * cdiv(length, queries),)](
        *results,
        *pitched(x),
        length,
        heads,
        queries,
        keys,
        matmul_precision(),
        num_warps=warps,
        num_stages=stages,
    )
    return results
