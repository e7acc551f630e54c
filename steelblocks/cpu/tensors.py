"""Tensors as the CPU kernels take them, and back."""

from typing import overload

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.layout import is_channels_last, is_pitched

_CPU = torch.device("cpu")


def _with_huge_pages(x: Tensor) -> Tensor:
    """Filling a large, fresh tensor otherwise costs more in page faults than in arithmetic."""
    if x.nbytes >= 4 << 20:
        native.prefer_huge_pages(tensor=x)
    return x


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return _with_huge_pages(torch.empty(shape, dtype=dtype, device=_CPU))


def empty_image(n: int, channels: int, height: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    strides = (height * width * channels, 1, width * channels, channels)
    return _with_huge_pages(torch.empty_strided((n, channels, height, width), strides, dtype=dtype, device=_CPU))


@overload
def dense(x: Tensor) -> Tensor: ...
@overload
def dense(x: Tensor | None) -> Tensor | None: ...
def dense(x: Tensor | None) -> Tensor | None:
    """`x` in contiguous fp32."""
    return x if x is None or (x.dtype is torch.float32 and x.is_contiguous()) else x.float().contiguous()


@overload
def image(x: Tensor) -> Tensor: ...
@overload
def image(x: Tensor | None) -> Tensor | None: ...
def image(x: Tensor | None) -> Tensor | None:
    """`x` in channels-last fp32. A slice of such a map's channels is not copied."""
    return None if x is None else pixel_map(x.float())


def pixel_map(x: Tensor) -> Tensor:
    """`x` channels-last, for the element-wise kernels, which take half precision as it is."""
    if x.is_contiguous(memory_format=torch.channels_last) or is_pitched(x):
        return x
    n, channels, height, width = x.shape
    return _copy(x, empty_image(n, channels, height, width, x.dtype))


def readable(x: Tensor) -> Tensor:
    """`x` in one of the dtypes that most kernels read: bf16 as it is, and any other as fp32."""
    return x if x.dtype is torch.bfloat16 or x.dtype is torch.float32 else x.float()


def readable_image(x: Tensor, like: Tensor | None = None) -> Tensor:
    """`x` channels-last, and readable or else in the dtype of `like`."""
    return pixel_map(readable(x) if like is None else x if x.dtype is like.dtype else x.to(like.dtype))


def flat(x: Tensor) -> Tensor:
    """`x` in fp32, in any layout whose last two axes flatten into one."""
    _, _, row, pixel = x.stride()
    return image(x) if row != x.shape[3] * pixel else x if x.dtype is torch.float32 else x.float()


def planes(x: Tensor) -> Tensor:
    """A contiguous copy of `x`."""
    return _copy(x, _with_huge_pages(x.new_empty(x.shape)))


def restore(result: Tensor, like: Tensor) -> Tensor:
    """A kernel's channels-last result in the memory format of `like`."""
    return result if is_channels_last(like) else planes(result)


def _copy(source: Tensor, destination: Tensor) -> Tensor:
    if source.dtype is not torch.float32 and source.dtype is not torch.bfloat16:
        return destination.copy_(source)
    native.reformat(source=source, destination=destination)
    return destination
