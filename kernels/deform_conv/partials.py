"""The sum of a few partial results that each span the batch.

`statistics.sum_parts` is for many short rows, and is specialised on their length, which here changes with the batch.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ..division import whole
from ..launch import cdiv, kernel

BLOCK = 1024


@kernel
def _sum_batches(partials, result, count: tl.int64, PARTS: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    count = whole(count, VECTOR)
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(PARTS):
        total += tl.load(partials + (part * count + index), index < count, 0.0)
    tl.store(result + index, total, index < count)


def sum_batches(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums contiguous fp32 parts × images × any sizes over the parts."""
    result = partials.new_empty(partials.shape[1:], dtype=dtype)
    count, vector = result.numel(), math.gcd(math.prod(result.shape[1:]), 8)
    _sum_batches[(cdiv(count, BLOCK),)](partials, result, count, PARTS=len(partials), VECTOR=vector, BLOCK=BLOCK)
    return result
