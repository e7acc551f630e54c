"""A map both whole and in equal groups of channels, with one pass for its gradient where autograd would take two."""

from typing import Any

import torch
from torch import Tensor

from steelblocks import backends
from steelblocks._torch import is_batched_gradient
from steelblocks.ops.operation import is_plain_call, needs_grad
from steelblocks.ops.track import KERNEL_DTYPES


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int) -> tuple[Tensor, ...]:
        return x[...], *x.split(width, 1)

    @staticmethod
    def backward(ctx: Any, whole: Tensor, *groups: Tensor) -> tuple[Tensor, None]:
        grads = whole, *groups
        if torch.is_grad_enabled() or not is_plain_call(grads) or any(map(is_batched_gradient, grads)):
            return whole + torch.cat(groups, 1), None
        return backends.kernels_of("cpu", "fork").add_groups(whole, groups), None


def fork(x: Tensor, width: int) -> tuple[Tensor, ...]:
    """x, then its groups of `width` channels. On a GPU the extra launches would cost more than the pass saves."""
    if (
        needs_grad(x)
        and is_plain_call((x,))
        and x.dtype in KERNEL_DTYPES
        and x.numel() > 0
        and backends.candidates(backends.choice.name, backends.device_type(x), "fork", x.get_device())
    ):
        return _Fork.apply(x, width)
    return x, *x.split(width, 1)
