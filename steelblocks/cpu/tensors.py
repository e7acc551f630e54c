"""Tensors as the CPU kernels take them, and back."""

from typing import overload

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.layout import is_channels_last

_CPU = torch.device("cpu")


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=_CPU)


def empty_image(n: int, channels: int, height: int, width: int) -> Tensor:
    strides = (height * width * channels, 1, width * channels, channels)
    return torch.empty_strided((n, channels, height, width), strides, dtype=torch.float32, device=_CPU)


@overload
def dense(x: Tensor) -> Tensor: ...
@overload
def dense(x: Tensor | None) -> Tensor | None: ...
def dense(x: Tensor | None) -> Tensor | None:
    """`x` in contiguous fp32."""
    return None if x is None else x.float().contiguous()


@overload
def image(x: Tensor) -> Tensor: ...
@overload
def image(x: Tensor | None) -> Tensor | None: ...
def image(x: Tensor | None) -> Tensor | None:
    """`x` in channels-last fp32. A slice of such a map's channels is not copied."""
    if x is None:
        return None
    x = x.float()
    if x.is_contiguous(memory_format=torch.channels_last):
        return x
    n, channels, height, width = x.shape
    pitch = x.stride(3)
    if pitch >= channels and x.stride() == (height * width * pitch, 1, width * pitch, pitch):
        return x
    copy = empty_image(n, channels, height, width)
    native.copy_map(x, copy)
    return copy


def restore(result: Tensor, like: Tensor) -> Tensor:
    """A kernel's channels-last result in the memory format of `like`."""
    if is_channels_last(like):
        return result
    copy = empty(*result.shape)
    native.copy_map(result, copy)
    return copy
