"""BatchNorm's running statistics, brought up to date in place.

The Triton kernels move them on their way. The CPU has a kernel for it, and tracers and transforms get plain PyTorch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steelblocks import backends

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Running(NamedTuple):
    """A BatchNorm's buffers, which are to move towards the statistics of `count` values in each channel."""

    mean: Tensor
    variance: Tensor
    batches: Tensor
    momentum: float | None  # None for the average of all batches
    count: int  # type: ignore[assignment]


def buffers_for_kernels(running: Sequence[Running | None], like: Tensor) -> list[Tensor]:
    """All the buffers, or none if a kernel on the device of `like` could not move one of them."""
    buffers: list[Tensor] = []
    for mean, variance, batches, momentum, _ in filter(None, running):
        if not (
            momentum is not None
            and type(mean) is type(variance) is type(batches) is Tensor
            and mean.dtype is variance.dtype in KERNEL_DTYPES
            and batches.dtype is torch.int64
            and mean.stride() == variance.stride() == (1,)
            and mean.device == variance.device == batches.device == like.device
        ):
            return []
        buffers += mean, variance, batches
    return buffers


def track(statistics: Tensor, running: Running, backend: str) -> None:
    """Counts a batch, and moves the buffers towards its 2×C mean and biased variance."""
    mean, variance, batches, momentum, count = running
    unbias = count / (count - 1)
    if backend != "reference":
        backends.kernels_of(backend, "track").track(statistics, mean, variance, batches, momentum, unbias)
        return
    batches.add_(1)
    batch_mean, batch_variance = statistics.to(mean.dtype)
    share = batches.to(mean.dtype).reciprocal() if momentum is None else momentum
    mean.lerp_(batch_mean, share)
    variance.lerp_(batch_variance * unbias, share)
