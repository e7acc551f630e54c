"""BatchNorm's running statistics and its count of batches, in one launch where torch takes four."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv

BLOCK = 256


@triton.jit
def _move(running, target, inside, momentum):
    """As torch's `lerp_`, which is exact at both ends."""
    start = tl.load(running, inside).to(tl.float32)
    gap = target - start
    tl.store(running, tl.where(momentum < 0.5, start + momentum * gap, target - (1 - momentum) * gap), inside)


@triton.jit
def _track(statistics, pitch, mean, variance, batches, momentum, unbias, channels, BLOCK: tl.constexpr):
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    _move(mean + channel, tl.load(statistics + channel, inside), inside, momentum)
    _move(variance + channel, tl.load(statistics + pitch + channel, inside) * unbias, inside, momentum)
    if tl.program_id(0) == 0:
        tl.store(batches, tl.load(batches) + 1)


def update(statistics: Tensor, mean: Tensor, variance: Tensor, batches: Tensor, momentum: float, unbias: float) -> None:
    channels = statistics.shape[1]
    _track[(cdiv(channels, BLOCK),)](
        statistics, statistics.stride(0), mean, variance, batches, momentum, unbias, channels, BLOCK
    )
