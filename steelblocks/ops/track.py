"""BatchNorm's running statistics, brought up to date in place.

An `Operation` changes none of its tensors, so this is not one: tracers and transforms get the reference. A back end's
module has `update`, with the reference's arguments, for a fixed momentum and contiguous buffers.
"""

import torch
from torch import Tensor

from steelblocks import backends
from steelblocks.ops.operation import is_plain_call, on_current_device


def reference(
    statistics: Tensor, mean: Tensor, variance: Tensor, batches: Tensor, momentum: float | None, unbias: float
) -> None:
    batches.add_(1)
    batch_mean, batch_variance = statistics.to(mean.dtype)
    share = batches.to(mean.dtype).reciprocal() if momentum is None else momentum
    mean.lerp_(batch_mean, share)
    variance.lerp_(batch_variance * unbias, share)


def update(
    statistics: Tensor, mean: Tensor, variance: Tensor, batches: Tensor, momentum: float | None, unbias: float
) -> None:
    """Counts a batch, and moves the buffers towards its 2×C mean and variance, the latter times `unbias`."""
    buffers = mean, variance, batches
    if (
        isinstance(momentum, float)
        and is_plain_call((statistics, *buffers))
        and mean.dtype is not torch.float64
        and (statistics.dtype, batches.dtype) == (torch.float32, torch.int64)
        and statistics.shape[1:] == mean.shape == variance.shape
        and (statistics.stride(1), *mean.stride(), *variance.stride()) == (1, 1, 1)
        and statistics.device == mean.device == batches.device
        and on_current_device(mean)
        and (names := backends.candidates(backends.choice.name, backends.device_type(mean), "track"))
    ):
        backends.kernels_of(names[0], "track").update(statistics, *buffers, momentum, unbias)
        torch.autograd.graph.increment_version(buffers)
    else:
        reference(statistics, *buffers, momentum, unbias)
