"""The head's logits into boxes and scores: a run of one image's points to a program."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.ops.decode import BINS, levels_of, outputs

from .activation import sigmoid
from .launch import block_size, cdiv, kernel

POINTS = 32


class Level(NamedTuple):
    """The logits are channels-last."""

    box_logits: Tensor
    class_logits: Tensor
    stride: float
    points: int  # in one image
    width: int


@triton.jit
def _expected_bin(first, valid, BINS: tl.constexpr):
    bins = tl.arange(0, BINS)[None, :]
    logits = tl.load(first[:, None] + bins, valid[:, None], 0.0).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return tl.sum(weights * bins, 1) / tl.sum(weights, 1)


@triton.jit
def _decode_run(
    out, level, pixel, point, valid, row_stride, CLASSES: tl.constexpr, CLASS_BLOCK: tl.constexpr, BINS: tl.constexpr
):
    for axis in tl.static_range(2):
        before = _expected_bin(level.box_logits + (pixel * 4 + axis) * BINS, valid, BINS)
        after = _expected_bin(level.box_logits + (pixel * 4 + axis + 2) * BINS, valid, BINS)
        cell = point % level.width if axis == 0 else point // level.width
        tl.store(out + axis * row_stride, (cell + 0.5 + (after - before) * 0.5) * level.stride, valid)
        tl.store(out + (axis + 2) * row_stride, (before + after) * level.stride, valid)
    for first in range(0, CLASSES, CLASS_BLOCK):
        label = first + tl.arange(0, CLASS_BLOCK)[None, :]
        mask = valid[:, None] & (label < CLASSES)
        logits = tl.load(level.class_logits + pixel[:, None] * CLASSES + label, mask, 0.0).to(tl.float32)
        tl.store(out[:, None] + (4 + label) * row_stride, sigmoid(logits), mask)


@kernel
def _decode(
    result,
    levels,
    runs: tl.int32,
    all_points: tl.int32,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    BINS: tl.constexpr,
    POINTS: tl.constexpr,
):
    """`runs` and `all_points` are for one image."""
    image, run, row_stride = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs, all_points.to(tl.int64)
    result += image * (4 + CLASSES) * row_stride
    for index in tl.static_range(len(levels)):
        points = levels[index].points
        if (run >= 0) & (run * POINTS < points):
            point = run * POINTS + tl.arange(0, POINTS)
            pixel, valid = image * points + point, point < points
            _decode_run(result + point, levels[index], pixel, point, valid, row_stride, CLASSES, CLASS_BLOCK, BINS)
        run -= (points + POINTS - 1) // POINTS
        result += points


def _level(box_logits: Tensor, class_logits: Tensor, stride: int) -> Level:
    height, width = class_logits.shape[2:]
    box_logits, class_logits = (x.permute(0, 2, 3, 1).contiguous() for x in (box_logits, class_logits))
    return Level(box_logits, class_logits, float(stride), height * width, width)


def forward(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    (result,) = outputs(*tensors, strides=strides)
    images, rows, all_points = result.shape
    levels, classes = tuple(_level(*level) for level in levels_of(tensors, strides)), rows - 4
    runs = sum(cdiv(level.points, POINTS) for level in levels)
    _decode[(images * runs,)](
        result,
        levels,
        runs,
        all_points,
        CLASSES=classes,
        CLASS_BLOCK=block_size(classes, 1, 32),
        BINS=BINS,
        POINTS=POINTS,
    )
    return [result]
