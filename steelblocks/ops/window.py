"""The geometry of a sliding window."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

IntPair = int | Sequence[int]
LIMIT = 2**24  # fp32 holds every whole coordinate up to here


class Window(NamedTuple):
    """How a window moves, whatever its size."""

    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int


def pair(name: str, value: Any, minimum: int) -> list[int]:
    """From one integer or two: Python's, NumPy's or torch's, in any sequence or array."""
    is_two = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    try:
        values = [v if isinstance(v, int) else operator.index(v) for v in (value if is_two else (value, value))]
    except TypeError:
        values = []
    if len(values) != 2 or any(not minimum <= v <= LIMIT for v in values):
        raise ValueError(f"{name} must be one or two integers from {minimum} to {LIMIT}, got {value}")
    return values


def output_shape(input: Sequence[int], weight: Sequence[int], window: Sequence[int]) -> tuple[int, int, int, int]:
    """From the two shapes, and a `Window`'s six integers."""
    stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x = window
    height = (input[2] + 2 * padding_y - dilation_y * (weight[2] - 1) - 1) // stride_y + 1
    width = (input[3] + 2 * padding_x - dilation_x * (weight[3] - 1) - 1) // stride_x + 1
    return input[0], weight[0], height, width


def flatten(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> Window:
    return Window(*stride, *padding, *dilation)


def is_depthwise(input: Tensor, weight: Tensor) -> bool:
    return weight.shape[1] == 1 and weight.shape[0] == input.shape[1]


def tap_positions(taps: int, outputs: int, stride: int, padding: int, dilation: int, like: Tensor) -> Tensor:
    """taps×outputs: where each tap lies along one axis of the input, with the dtype and device of `like`."""
    tap = torch.arange(taps, device=like.device) * dilation - padding
    return (tap[:, None] + torch.arange(outputs, device=like.device) * stride).to(like.dtype)
