"""Several small copies, or several sums over parts, in one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv

_COPIED, _PARTS, _COLUMNS = 1024, 64, 64


@triton.jit
def _copy_all(jobs, BLOCK: tl.constexpr):
    """A job is its target, source and size, the target's two inner sides, and the source's three strides."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for number in tl.static_range(len(jobs)):
        job = jobs[number]
        if tl.program_id(1) == number:
            line = index // job[4]
            offset = line // job[3] * job[5] + line % job[3] * job[6] + (index - line * job[4]) * job[7]
            tl.store(job[0] + index, tl.load(job[1] + offset, index < job[2]), index < job[2])


def copy_all(sources: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Contiguous copies of tensors with three dimensions."""
    targets = [x.new_empty(x.shape, dtype=dtype) for x, dtype in zip(sources, dtypes, strict=True)]
    jobs = tuple(
        (target, x, x.numel(), *map(tl.constexpr, (*x.shape[1:], *x.stride())))
        for target, x in zip(targets, sources, strict=True)
    )
    if jobs:
        _copy_all[(cdiv(max(map(Tensor.numel, sources)), _COPIED), len(jobs))](jobs, _COPIED)
    return targets


@triton.jit
def _sum_all(jobs, sums, PARTS: tl.constexpr, COLUMNS: tl.constexpr):
    """A job is its source, 16 times its parts (so that Triton does not specialise), its size and its first program."""
    source, parts, size, first = jobs[0][0], jobs[0][1], jobs[0][2], jobs[0][3]
    for number in tl.static_range(1, len(jobs)):
        job = jobs[number]
        later = tl.program_id(0) >= job[3]
        source, parts = tl.where(later, job[0], source), tl.where(later, job[1], parts)
        size, first = tl.where(later, job[2], size), tl.where(later, job[3], first)
    column = (tl.program_id(0) - first) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((PARTS, COLUMNS), tl.float32)
    for start in range(0, parts // 16, PARTS):
        part = start + tl.arange(0, PARTS)
        inside = (part < parts // 16)[:, None] & (column < size)[None, :]
        total += tl.load(source + part[:, None] * size + column[None, :], inside, 0.0)
    tl.store(sums + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.sum(total, 0))


def sum_all(partials: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """The sums of contiguous fp32 matrices over their rows, in one vector, and where in it each starts."""
    jobs, starts, programs = [], [], 0
    for x in partials:
        parts, size = x.shape
        jobs.append((x, 16 * parts, tl.constexpr(size), tl.constexpr(programs)))
        starts.append(programs * _COLUMNS)
        programs += cdiv(size, _COLUMNS)
    sums = partials[0].new_empty(programs * _COLUMNS, dtype=dtype)
    _sum_all[(programs,)](tuple(jobs), sums, _PARTS, _COLUMNS, num_warps=8)
    return sums, starts
