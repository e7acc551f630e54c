"""The BatchNorm modules that blocks own, run and kept up by the fused operations."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor, nn

from steelblocks._torch import running_buffers
from steelblocks.nn.children import read_norm
from steelblocks.ops import norm_act
from steelblocks.ops.conv import add_epilogue
from steelblocks.ops.track import Running

EPS = 1e-3  # Ultralytics'; torch's is 1e-5


def make_norm(channels: int, eps: float = EPS, **factory: Any) -> nn.BatchNorm2d:
    if not isinstance(eps, Real) or not 0 < float(eps) < math.inf:
        raise ValueError(f"eps must be a positive number, got {eps!r}")
    return nn.BatchNorm2d(channels, eps=float(eps), momentum=0.03, **factory)


def running_of(norm: Any, count: int) -> Running | None:
    """For an operation that normalises `count` values a channel: the buffers that BatchNorm would move, if any."""
    if not norm.training and norm.track_running_stats:
        return None
    mean, variance, batches = running_buffers(norm)
    if (norm.training or mean is None) and count == 1:
        raise ValueError("BatchNorm expected more than 1 value per channel when training, got a single 1×1 map")
    if not norm.track_running_stats:
        return None
    return Running(mean, variance, batches, None if norm.momentum is None else float(norm.momentum), count)


def pixels_of(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def normalise(
    inputs: Sequence[Tensor], norms: Sequence[Any], activation: str = "none", skip: Tensor | None = None
) -> Tensor:
    """activation(Σ norm(input)) + skip, in one operation where that can stand in for the modules."""
    tensors: list[Any] = [read_norm(norm) for norm in norms]
    if all(tensors) and inputs[0].dim() == 4:
        pixels = pixels_of(inputs[0])
        running, eps = [running_of(norm, pixels) for norm in norms], [norm.eps for norm in norms]
        result = norm_act.by_kernel(inputs, tensors, skip, running, eps=eps, activation=activation)
        if result is not None:
            return result
    total, *others = [norm(x) for x, norm in zip(inputs, norms, strict=True)]
    return add_epilogue(sum(others, total), activation, skip)
