"""Memory formats: an output keeps its input's, and the kernels work channels-last."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


def is_channels_last(x: Tensor) -> bool:
    """True also for a slice of a channels-last map."""
    return x.stride(1) == 1


def memory_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def empty_map(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised map with the dtype, device and memory format of `like`."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format(like))


def is_exporting() -> bool:
    """True under torch.export, torch.jit.trace and either ONNX exporter."""
    # The flag itself, because on torch 2.11 `torch.compiler.is_exporting()` is true under torch.compile too.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def to_channels_last(x: Tensor) -> Tensor:
    if is_exporting() or is_channels_last(x):
        return x
    if torch._C._are_functorch_transforms_active():  # vmap knows only the contiguous format
        return x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
    return x.clone(memory_format=torch.channels_last)


def in_format_of(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the memory format of `like`. An exported graph has no formats, and gets no copies for them."""
    if is_exporting():
        return x
    return to_channels_last(x) if is_channels_last(like) else x.contiguous()


def untraced(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls `function` out of torch.jit.trace's sight. There, sizes are tensors, and each test of one warns."""
    if not torch.jit.is_tracing():
        return function(*args, **kwargs)
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
