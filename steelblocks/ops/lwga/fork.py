"""A map both whole and in equal groups of channels, with one pass for its gradient where autograd would take two."""

from typing import Any

import torch
from torch import Tensor

from steelblocks import backends
from steelblocks._torch import is_batched_gradient, is_transformed
from steelblocks.ops.operation import needs_grad
from steelblocks.tracing import is_exporting


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int) -> tuple[Tensor, ...]:
        return x[...], *x.split(width, 1)

    @staticmethod
    def backward(ctx: Any, whole: Tensor, *groups: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled() or is_transformed() or any(map(is_batched_gradient, groups)):
            return whole + torch.cat(groups, 1), None
        total = torch.empty_like(whole, memory_format=torch.channels_last)
        for group, part, target in zip(groups, whole.chunk(len(groups), 1), total.chunk(len(groups), 1), strict=True):
            torch.add(part, group, out=target)
        return total, None


def fork(x: Tensor, width: int) -> tuple[Tensor, ...]:
    """x, then its groups of `width` channels. On a GPU the extra launches would cost more than the pass saves."""
    if (
        x.is_cpu
        and backends.choice.name != "triton"
        and needs_grad(x)
        and not (torch.compiler.is_compiling() or is_exporting() or is_transformed())
    ):
        return _Fork.apply(x, width)
    return x, *x.split(width, 1)
