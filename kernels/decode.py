"""The head's logits into boxes and scores: one launch for each level, a run of one image's points to a program."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.ops.decode import BINS, levels_of, outputs

from .activation import sigmoid
from .launch import block_size, cdiv

POINTS = 32


@triton.jit
def _expected_bin(first, inside, BINS: tl.constexpr):
    bins = tl.arange(0, BINS)[None, :]
    logits = tl.load(first[:, None] + bins, inside[:, None], 0.0).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return tl.sum(weights * bins, 1) / tl.sum(weights, 1)


@triton.jit
def _decode(
    result,
    boxes,
    scores,
    start,
    points,
    total,
    width,
    stride,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    POINTS: tl.constexpr,
):
    blocks = tl.cdiv(points, POINTS)
    image = (tl.program_id(0) // blocks).to(tl.int64)
    point = tl.program_id(0) % blocks * POINTS + tl.arange(0, POINTS)
    inside, pixel = point < points, image * points + point
    row = tl.full((), 0, tl.int64) + total
    out = result + image * (4 + CLASSES) * row + start + point
    for axis in tl.static_range(2):
        before = _expected_bin(boxes + (pixel * 4 + axis) * BINS, inside, BINS)
        after = _expected_bin(boxes + (pixel * 4 + axis + 2) * BINS, inside, BINS)
        cell = point % width if axis == 0 else point // width
        tl.store(out + axis * row, (cell + 0.5 + (after - before) * 0.5) * stride, inside)
        tl.store(out + (axis + 2) * row, (before + after) * stride, inside)
    for first in range(0, CLASSES, CLASS_BLOCK):
        kind = first + tl.arange(0, CLASS_BLOCK)[None, :]
        exists = inside[:, None] & (kind < CLASSES)
        logits = tl.load(scores + pixel[:, None] * CLASSES + kind, exists, 0.0).to(tl.float32)
        tl.store(out[:, None] + (4 + kind) * row, sigmoid(logits), exists)


def forward(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    (result,) = outputs(*tensors, strides=strides)
    start = 0
    for box, logits, stride in levels_of(tensors, strides):
        n, classes, height, width = logits.shape
        maps = (x.permute(0, 2, 3, 1).contiguous() for x in (box, logits))
        points, sizes = height * width, (classes, block_size(classes, 1, 32), BINS, POINTS)
        _decode[(n * cdiv(points, POINTS),)](
            result, *maps, start, points, result.shape[2], width, float(stride), *sizes
        )
        start += points
    return [result]
