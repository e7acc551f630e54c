"""The geometry of a sliding window."""

from collections.abc import Sequence

import torch
from torch import Tensor

IntPair = int | Sequence[int]
LIMIT = 2**24  # fp32 holds every whole coordinate up to here


def pair(name: str, value: IntPair, minimum: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value, value]
    if len(values) != 2 or any(isinstance(v, float) or not minimum <= v <= LIMIT for v in values):
        raise ValueError(f"{name} must be one or two integers from {minimum} to {LIMIT}, got {value}")
    return values


def output_size(
    input: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> tuple[int, int]:
    _, _, height, width = input.shape
    _, _, rows, columns = weight.shape
    return (
        (height + 2 * padding[0] - dilation[0] * (rows - 1) - 1) // stride[0] + 1,
        (width + 2 * padding[1] - dilation[1] * (columns - 1) - 1) // stride[1] + 1,
    )


def flatten(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> tuple[int, ...]:
    """A window's six integers, as the C++ kernels take them."""
    return *stride, *padding, *dilation


def is_depthwise(input: Tensor, weight: Tensor) -> bool:
    return weight.shape[1] == 1 and weight.shape[0] == input.shape[1]


def tap_positions(taps: int, outputs: int, stride: int, padding: int, dilation: int, like: Tensor) -> Tensor:
    """taps×outputs: where each tap lies along one axis of the input, with the dtype and device of `like`."""
    tap = torch.arange(taps, device=like.device) * dilation - padding
    return (tap[:, None] + torch.arange(outputs, device=like.device) * stride).to(like.dtype)
