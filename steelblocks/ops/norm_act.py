"""activation(Σ BatchNorm(branch)) + skip over one to three branches: the tail of RepConv and of Conv-BN-SiLU.

The tensors are five for each branch (the map, weight, bias, mean and variance), then the skip or None. The maps share
a shape and a dtype. A branch whose mean and variance are None is normalised by its batch's statistics. After the
result comes a branches×2×C fp32 tensor of the mean and the biased variance that each branch was normalised by.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.operation import Buffers, Operation


class Branch(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor
    mean: Tensor | None
    variance: Tensor | None


def branches_of(tensors: Sequence[Any]) -> list[Branch]:
    return [Branch(*tensors[start : start + 5]) for start in range(0, len(tensors) - 1, 5)]


def batch_norm(
    input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """BatchNorm in plain PyTorch, with the 2×C statistics that it used: the given ones, or else the batch's."""
    exact = torch.promote_types(input.dtype, torch.float32)
    weight, bias = weight.to(exact), bias.to(exact)
    if mean is not None and variance is not None:
        mean, variance = mean.to(exact), variance.to(exact)
        return F.batch_norm(input, mean, variance, weight, bias, eps=eps), torch.stack([mean, variance])
    variance, mean = torch.var_mean(input.detach().to(exact), (0, 2, 3), correction=0)
    return F.batch_norm(input, None, None, weight, bias, training=True, eps=eps), torch.stack([mean, variance])


def reference(*tensors: Tensor | None, eps: Sequence[float], activation: str) -> list[Tensor]:
    normalised = [batch_norm(*branch, e) for branch, e in zip(branches_of(tensors), eps, strict=True)]
    first, *others = [values for values, _ in normalised]
    result, skip = ACTIVATIONS[activation](sum(others, first)), tensors[-1]
    return [result if skip is None else result + skip, torch.stack([statistics for _, statistics in normalised])]


def _outputs(first: Tensor, *_: Tensor | None, eps: Sequence[float], activation: str) -> list[Tensor]:
    return [empty_map(first, *first.shape), first.new_empty(len(eps), 2, first.shape[1], dtype=torch.float32)]


operation = Operation("norm_act", "float[] eps, str activation", reference, _outputs)


def by_kernel(
    inputs: Sequence[Tensor],
    norms: Sequence[Sequence[Tensor | None]],
    skip: Tensor | None,
    running: Buffers,
    **options: Any,
) -> Tensor | None:
    """As `Operation.by_kernel`, for maps of any dtypes, four tensors for each one's norm, and any skip."""
    first = inputs[0]
    # Under autocast, RepConv's third branch is not lowered.
    if len(inputs) > 1 and len({x.dtype for x in inputs}) > 1 and operation.candidates(first):
        first, *_ = inputs = [x.float() for x in inputs]
    fused_skip = skip if skip is not None and (skip.dtype, skip.shape) == (first.dtype, first.shape) else None
    tensors: list[Tensor | None] = []
    for x, norm in zip(inputs, norms, strict=True):
        tensors += x, *norm
    result: Any = operation.by_kernel(*tensors, fused_skip, running=running, **options)
    return result if result is None or skip is fused_skip else result + skip
