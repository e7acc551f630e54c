"""LWGA's global branch as a chain of launches, for `lwga_block`.

`unit` is the weight and bias of each convolution, in the order in which they run, and `taps` is the two depthwise
weights as `depthwise` reads them. Gradients of parameters are rows of partial sums.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from steelblocks.ops.lwga import FAR_DILATION
from steelblocks.ops.pool import pooled_size

from . import attention, blend, dense, depthwise, norm_act, pool
from .launch import cdiv
from .pixels import empty_pixels, sized_jit
from .rows import Norm, gelu_slope

_BLOCK = 1024


@sized_jit
def _feature_grad(through_near, through_product, expanded, projected, result, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index // 4 < count
    total = tl.load(through_product + index, inside).to(tl.float32) * tl.load(expanded + index, inside).to(tl.float32)
    total += tl.load(through_near + index, inside).to(tl.float32)
    slope = gelu_slope(tl.load(projected + index, inside).to(tl.float32), result.dtype.element_ty)
    tl.store(result + index, total * slope, inside)


def _pairs(unit: Sequence[Any]) -> list[tuple[Tensor, Any]]:
    return list(zip(unit[::2], unit[1::2], strict=True))


def _select(x: Tensor, unit: Sequence[Any], taps: Sequence[Tensor], keep: bool) -> tuple[Tensor, list[Any]]:
    """The selective-kernel unit, from the pool up to its last convolution."""
    project, near, far, reduce_near, reduce_far, select, expand, _ = _pairs(unit)
    projected, expanded = (
        empty_pixels(x, *x.shape[:2], *map(pooled_size, x.shape[2:])) if keep else None for _ in range(2)
    )
    features = dense.convolve(x, *project, pool=True, sums=projected, gelu=True)
    near_view = depthwise.convolve(features, taps[0], near[1], 1)
    far_view = depthwise.convolve(near_view, taps[1], far[1], FAR_DILATION)
    halves = dense.convolve(near_view, *reduce_near), dense.convolve(far_view, *reduce_far)
    blended, planes = blend.forward(*halves, *select)
    product = dense.convolve(blended, *expand, sums=expanded, factor=features)
    return product, [projected, features, near_view, far_view, halves, planes, blended, expanded]


def _select_grads(
    grad: Tensor, kept: Sequence[Any], unit: Sequence[Any], taps: Sequence[Tensor]
) -> tuple[Tensor, list[Any]]:
    """From the gradient of the last convolution's result to that of the first's, and those of the layers between."""
    _, near, far, reduce_near, reduce_far, select, expand, project = _pairs(unit)
    projected, features, near_view, far_view, halves, planes, blended, expanded = kept
    grad_product, grad_projected = torch.empty_like(features), torch.empty_like(features)
    grad_expanded = dense.convolve(grad, project[0], transposed=True, sums=grad_product, factor=features)
    grad_blended = dense.convolve(grad_expanded, expand[0], transposed=True)
    grads: list[Any] = blend.backward(grad_blended, [planes], [True] * 4, halves[0], halves[1], *select)
    grad_far = dense.convolve(grads[1], reduce_far[0], transposed=True)
    through_far = depthwise.convolve(grad_far, taps[1], None, FAR_DILATION, transposed=True)
    grad_near = dense.convolve(grads[0], reduce_near[0], transposed=True, skip=through_far)
    through_near = depthwise.convolve(grad_near, taps[0], None, 1, transposed=True)
    _feature_grad[(cdiv(features.numel(), _BLOCK),)](
        through_near, grad_product, expanded, projected, grad_projected, features.numel() // 4, _BLOCK
    )
    return grad_projected, [
        *depthwise.parameter_grads(features, grad_near, *near, 1),
        *depthwise.parameter_grads(near_view, grad_far, *far, FAR_DILATION),
        *dense.parameter_grads(near_view, grads[0], *reduce_near),
        *dense.parameter_grads(far_view, grads[1], *reduce_far),
        *(summed.as_strided((1, summed.numel()), (1, 1)) for summed in grads[2:]),
        *dense.parameter_grads(blended, grad_expanded, *expand),
    ]


def infer(x: Tensor, mode: str, unit: Sequence[Any], taps: Sequence[Tensor], norm: Norm) -> Tensor:
    first, *_, last = _pairs(unit)
    if mode == "full":
        return dense.convolve(attention.attend(dense.convolve(x, *first)), *last, skip=x, norm=norm)
    if mode == "pooled":
        attended = attention.attend(dense.convolve(x, *first, pool=True))
        return pool.add_at_maxima(x, dense.convolve(attended, *last, norm=norm), x)
    return pool.add_at_maxima(x, dense.convolve(_select(x, unit, taps, keep=False)[0], *last), x, norm)


def forward(
    x: Tensor, mode: str, unit: Sequence[Any], taps: Sequence[Tensor], norm: Sequence[Any], eps: float
) -> tuple[Tensor, Tensor, Tensor, list[Any]]:
    """The result, the map that is normalised, its statistics, and what else backward needs."""
    first, *_, last = _pairs(unit)
    if mode == "conv":
        inner, kept = _select(x, unit, taps, keep=True)
    else:
        qkv = dense.convolve(x, *first, pool=mode == "pooled")
        inner, saved = attention.forward(qkv)
        kept = [qkv, saved]
    raw = dense.convolve(inner, *last, skip=x if mode == "full" else None)
    if mode == "conv":
        raw = pool.add_at_maxima(x, raw, x)
    result, statistics = norm_act.forward(raw, *norm, None, eps=[eps], activation="none")
    return pool.add_at_maxima(x, result, x) if mode == "pooled" else result, raw, statistics, [inner, *kept]


def backward(
    grad: Tensor,
    x: Tensor,
    mode: str,
    unit: Sequence[Any],
    taps: Sequence[Tensor],
    norm: Sequence[Any],
    eps: float,
    extras: Sequence[Any],
) -> tuple[Tensor, list[Any], list[Any]]:
    """The gradients of x, of the norm's weight and bias, and of `unit`."""
    (first, *_, last), (raw, statistics, (inner, *kept)) = _pairs(unit), extras
    above = pool.read_at_maxima(x, grad) if mode == "pooled" else grad
    grads: list[Any] = norm_act.backward(
        above, [statistics], [True] * 3 + [False] * 3, raw, *norm, None, eps=[eps], activation="none"
    )
    direct = grad if mode == "pooled" else grads[0]
    grad_last = pool.read_at_maxima(x, grads[0]) if mode == "conv" else grads[0]
    if mode == "conv":
        grad_first, between = _select_grads(grad_last, kept, unit, taps)
    else:
        grad_inner = dense.convolve(grad_last, last[0], transposed=True)
        grad_first, between = attention.gradient(grad_inner, *kept), []
    grad_x = dense.convolve(grad_first, first[0], transposed=True, skip=direct if mode == "full" else None)
    if mode != "full":
        grad_x = pool.add_at_maxima(x, grad_x, direct)
    ends = dense.parameter_grads(x, grad_first, *first, pool=mode != "full")
    return grad_x, grads[1:3], [*ends, *between, *dense.parameter_grads(inner, grad_last, *last)]
