"""BatchNorm inside another kernel: its statistics, its running statistics, and its derivative.

With x̂ the normalised input and g the gradient of the output, the weight's gradient is Σ g·x̂ and the bias's is Σ g. On
batch statistics the input's is scale · (g − mean(g) − x̂ · mean(g·x̂)), and otherwise scale · g.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.ops.track import Running

from .shapes import require_shape
from .statistics import Statistics, merge_moments
from .tiles import load_row


class Norm(NamedTuple):
    """A BatchNorm as a kernel takes it. The vectors are contiguous, and of any floating dtype."""

    weight: Tensor
    bias: Tensor
    mean: Tensor | None  # None for the batch's
    variance: Tensor | None
    eps: float
    running_mean: Tensor | None = None  # None unless the kernel is to move them
    running_variance: Tensor | None = None
    batches: Tensor | None = None
    momentum: float | None = None


class Terms(NamedTuple):
    """The output is (x − mean) · scale + bias. All are zero past the last channel."""

    mean: Any
    inverse_std: Any
    scale: Any
    bias: Any


def norm_of(
    weight: Tensor,
    bias: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    running: Running | None = None,
) -> Norm:
    if mean is not None and variance is not None:
        mean, variance = mean.contiguous(), variance.contiguous()
    if running is None:
        return Norm(weight.contiguous(), bias.contiguous(), mean, variance, float(eps))
    moved = running.mean, running.variance, running.batches, running.momentum
    return Norm(weight.contiguous(), bias.contiguous(), mean, variance, float(eps), *moved)


def require_channels(channels: int, *norms: Sequence[Any]) -> None:
    """Each norm is a `Norm`, or any other run of its fields."""
    vectors = [item for norm in norms for item in norm if isinstance(item, Tensor) and item.is_floating_point()]
    require_shape("a BatchNorm's weights and statistics", (channels,), *vectors)


@triton.jit
def load_statistics(mean, variance, channel, CHANNELS: tl.constexpr, count=0.0):
    return Statistics(load_row(mean, channel, CHANNELS), load_row(variance, channel, CHANNELS), count)


@triton.jit
def find_statistics(norm, moments, parts, channel, CHANNELS: tl.constexpr, STEP: tl.constexpr = 4096):
    """The norm's own statistics, or else the batch's from its partial moments."""
    if norm.mean is None:
        found = merge_moments(moments, parts, channel, CHANNELS, STEP)
    else:
        found = load_statistics(norm.mean, norm.variance, channel, CHANNELS)
    return found


@triton.jit
def _move(running, target, mask, momentum):
    """As torch's `lerp_`, which is exact at both ends."""
    start = tl.load(running, mask).to(tl.float32)
    gap = target - start
    tl.store(running, tl.where(momentum < 0.5, start + momentum * gap, target - (1 - momentum) * gap), mask)


@triton.jit
def record_statistics(norm, found, statistics, pitch, channel, CHANNELS: tl.constexpr):
    """Moves any running statistics, and writes two rows of `statistics` unless it is None. Once for a channel."""
    mask = channel < CHANNELS
    if statistics is not None:
        tl.store(statistics + channel, found.mean, mask)
        tl.store(statistics + pitch + channel, found.variance, mask)
    if norm.running_mean is not None:
        _move(norm.running_mean + channel, found.mean, mask, norm.momentum)
        _move(norm.running_variance + channel, found.variance * (found.count / (found.count - 1)), mask, norm.momentum)
        tl.store(norm.batches + channel, tl.load(norm.batches + channel, channel == 0) + 1, channel == 0)


@triton.jit
def terms_of(norm, found, channel, CHANNELS: tl.constexpr):
    inverse_std = tl.where(channel < CHANNELS, tl.rsqrt(found.variance + norm.eps), 0.0)
    scale = inverse_std * load_row(norm.weight, channel, CHANNELS)
    return Terms(found.mean, inverse_std, scale, load_row(norm.bias, channel, CHANNELS))


@triton.jit
def saved_terms(norm, statistics, channel, CHANNELS: tl.constexpr):
    """From the 2×C mean and variance that the forward pass wrote."""
    return terms_of(norm, load_statistics(statistics, statistics + CHANNELS, channel, CHANNELS), channel, CHANNELS)


@triton.jit
def normalise(values, terms):
    """The norm's output for a tile of pixels × channels."""
    return (values - terms.mean[None, :]) * terms.scale[None, :] + terms.bias[None, :]
