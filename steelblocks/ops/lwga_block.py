"""The whole LWGA block on a GPU, as one call in inference and as one node of autograd's graph in training.

The tensors are those of `lwga`. In training every norm uses its batch's statistics and updates its running ones, which
an `Operation` may not do. So this is not one, and serves only plain calls: tracers get the block's single operations.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelblocks import backends
from steelblocks.ops import lwga
from steelblocks.ops.operation import is_plain_call, is_transformed, needs_grad, on_current_device

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Settings(NamedTuple):
    mode: str
    dtype: torch.dtype  # to compute in
    autocast: bool
    eps: tuple[float, ...]
    momenta: tuple[float, ...]  # none in inference


def is_available(x: Tensor) -> bool:
    found = backends.candidates(backends.choice.name, backends.device_type(x), "lwga_block")
    return bool(found) and x.dtype in _DTYPES and is_plain_call((x,)) and on_current_device(x) and x.numel() > 0


def fits(settings: Settings, x: Tensor, *tensors: Any) -> bool:
    """True if the tensors have the shapes that the block is built with, lie densely beside x, and suit its dtype."""
    whole, quarter, half = x.shape[1], x.shape[1] // 4, x.shape[1] // 8

    def conv(filters: int, channels: int, side: int = 1) -> list[tuple[int, ...]]:
        return [(filters, channels, side, side), (filters,)]

    def mlp(channels: int, hidden: int) -> list[tuple[int, ...]]:
        return [(hidden, channels, 1, 1), *[(hidden,)] * 4, (channels, hidden, 1, 1)]

    shapes = [*mlp(quarter, whole), *mlp(whole, 2 * whole), *[(whole,)] * 4, *conv(quarter, quarter, 3)]
    shapes += [*[(quarter,)] * 4, (quarter, 4, 33), *[(quarter,)] * 8]
    if settings.mode == "conv":
        shapes += [*conv(quarter, quarter), *conv(quarter, 1, 5), *conv(quarter, 1, 7), *conv(half, quarter) * 2]
        shapes += [*conv(2, 2, 7), *conv(quarter, half), *conv(quarter, quarter)]
    else:
        shapes += [*conv(3 * quarter, quarter), *conv(quarter, quarter)]
    if settings.momenta:
        shapes += [shape for n in (whole, 2 * whole, whole, *[quarter] * 3) for shape in ((n,), (n,), ())]

    def suits(t: Tensor, shape: tuple[int, ...]) -> bool:
        dtypes = (torch.int64,) if not shape else (x.dtype,) if len(shape) == 4 and not settings.autocast else _DTYPES
        dense = t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last)
        return t.shape == shape and t.dtype in dtypes and t.device == x.device and dense

    return len(shapes) == len(tensors) and all(t is None or suits(t, s) for t, s in zip(tensors, shapes, strict=True))


class _Training(torch.autograd.Function):
    """Takes a call that has been made, so that the GPU is at work while autograd does its bookkeeping."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Settings, Any, list[Tensor]], *tensors: Tensor | None) -> Tensor:
        ctx.settings, ctx.plan, (result, scratch) = call
        ctx.save_for_backward(scratch, *tensors)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings, saved, needs = ctx.settings, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or is_transformed() or torch._C._functorch.is_legacy_batchedtensor(grad):
            options = {"mode": settings.mode, "eps": settings.eps}
            remaining = iter(lwga.operation._reference_gradients(grad, needs, saved[1:], options))
            return None, *[next(remaining) if need else None for need in needs]
        return None, *backends.kernels_of("triton", "lwga_block").backward(settings, ctx.plan, grad, *saved)


def run(
    x: Tensor,
    tensors: Sequence[Any],
    buffers: Sequence[Tensor],
    mode: str,
    eps: Sequence[float],
    momenta: Sequence[float],
) -> Tensor | None:
    """The channels-last result, or None if the block must be run in pieces.

    Args:
        buffers: In training, each norm's running mean, variance and count; its mean and variance in `tensors` are None.
    """
    device = "cuda" if x.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else x.dtype
    if not is_plain_call(tensors) or x.dtype not in (dtype, torch.float32):
        return None
    settings = Settings(mode, dtype, autocast, tuple(eps), tuple(momenta))
    x = x.contiguous(memory_format=torch.channels_last)
    call = backends.kernels_of("triton", "lwga_block").forward(settings, x, *tensors, *buffers)
    if call is None:
        return None
    if buffers:
        torch.autograd.graph.increment_version(buffers)
    return _Training.apply((settings, *call), x, *tensors) if buffers and needs_grad(x, *tensors) else call[1][0]
