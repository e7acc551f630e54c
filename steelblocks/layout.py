"""Memory formats: an output keeps its input's, and the kernels work channels-last."""

import torch
from torch import Tensor

from steelblocks._torch import are_transforms_active
from steelblocks.tracing import is_exporting


def is_channels_last(x: Tensor) -> bool:
    """True also for a slice of a channels-last map."""
    return x.stride(1) == 1


def memory_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def empty_map(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised map with the dtype, device and memory format of `like`."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like))


def empty_pixels(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised channels-last map on the device of `like`."""
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def is_pitched(x: Tensor) -> bool:
    """True if `x` is channels-last, or a slice of such a map's channels: its pixels are one stride apart."""
    _, channels, height, width = x.shape
    pitch = x.stride(3)
    return pitch >= channels and x.stride() == (height * width * pitch, 1, width * pitch, pitch)


def pitched(x: Tensor) -> tuple[Tensor, int]:
    """`x`, copied unless it is pitched, and the distance between its pixels."""
    return (x, x.stride(3)) if is_pitched(x) else (x.contiguous(memory_format=torch.channels_last), x.shape[1])


def with_format(x: Tensor, channels_last: bool) -> Tensor:
    """`x` in one of the two formats, by torch's copy. An exported graph has no formats, and gets no copies for them."""
    if is_exporting():
        return x
    if not channels_last:
        return x.contiguous()
    if is_channels_last(x):
        return x
    if are_transforms_active():  # vmap knows only the contiguous format
        return x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    return x.clone(memory_format=torch.channels_last)
