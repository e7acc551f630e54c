"""The head's logits into boxes and scores: a run of one image's points to a program."""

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
def _decode_run(
    out, level, pixel, point, inside, width, row, CLASSES: tl.constexpr, CLASS_BLOCK: tl.constexpr, BINS: tl.constexpr
):
    for axis in tl.static_range(2):
        before = _expected_bin(level[0] + (pixel * 4 + axis) * BINS, inside, BINS)
        after = _expected_bin(level[0] + (pixel * 4 + axis + 2) * BINS, inside, BINS)
        cell = point % width if axis == 0 else point // width
        tl.store(out + axis * row, (cell + 0.5 + (after - before) * 0.5) * level[2], inside)
        tl.store(out + (axis + 2) * row, (before + after) * level[2], inside)
    for first in range(0, CLASSES, CLASS_BLOCK):
        kind = first + tl.arange(0, CLASS_BLOCK)[None, :]
        exists = inside[:, None] & (kind < CLASSES)
        logits = tl.load(level[1] + pixel[:, None] * CLASSES + kind, exists, 0.0).to(tl.float32)
        tl.store(out[:, None] + (4 + kind) * row, sigmoid(logits), exists)


@triton.jit(do_not_specialize=["runs", "total"])
def _decode(
    result,
    levels,
    runs,
    total,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    POINTS: tl.constexpr,
):
    """A level is its box logits, class logits, stride, points and width. `runs` and `total` are for one image."""
    image, run, row = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs, total.to(tl.int64)
    result += image * (4 + CLASSES) * row
    for index in tl.static_range(len(levels)):
        points, width = levels[index][3], levels[index][4]
        if (run >= 0) & (run * POINTS < points):
            point = run * POINTS + tl.arange(0, POINTS)
            pixel, inside = image * points + point, point < points
            _decode_run(result + point, levels[index], pixel, point, inside, width, row, CLASSES, CLASS_BLOCK, BINS)
        run -= (points + POINTS - 1) // POINTS
        result += points


def forward(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    (result,) = outputs(*tensors, strides=strides)
    levels, runs = [], 0
    for box, logits, stride in levels_of(tensors, strides):
        n, classes, height, width = logits.shape
        levels.append(
            (*(x.permute(0, 2, 3, 1).contiguous() for x in (box, logits)), float(stride), height * width, width)
        )
        runs += cdiv(height * width, POINTS)
    sizes = classes, block_size(classes, 1, 32), BINS, POINTS
    _decode[(n * runs,)](result, tuple(levels), runs, result.shape[2], *sizes)
    return [result]
