from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, flat, readable, readable_image, restore
from steelblocks.layout import is_channels_last
from steelblocks.ops.window import flatten, is_depthwise


class Gradients(NamedTuple):
    input: Tensor | None
    offset: Tensor | None
    weight: Tensor | None  # channels-last
    mask: Tensor | None


def _flat_map(x: Tensor) -> Tensor:
    """`x` readable, in any layout whose last two axes flatten into one."""
    return readable(x) if x.stride(2) == x.shape[3] * x.stride(3) else readable_image(x)


def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: Any
) -> list[Tensor]:
    n, _, height, width = offset.shape
    direct = is_depthwise(input, weight) and not is_channels_last(input)  # that kernel writes either format
    x = readable(input)
    result = (empty if direct else empty_image)(n, weight.shape[0], height, width, dtype=x.dtype)
    mask = None if mask is None else _flat_map(mask)
    native.deform_forward(
        input=x,
        offset=_flat_map(offset),
        weight=flat(weight),
        bias=dense(bias),
        mask=mask,
        result=result,
        window=flatten(**window),
    )
    return [result if direct else restore(result, input)]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    **window: Any,
) -> list[Tensor | None]:
    grad = _flat_map(grad) if is_depthwise(input, weight) else readable_image(grad)
    input, offset, mask = readable(input), _flat_map(offset), None if mask is None else _flat_map(mask)
    needs_input, needs_offset, needs_weight, needs_bias, needs_mask = needs
    grads = Gradients(
        input=torch.empty_like(input) if needs_input else None,
        offset=torch.empty_like(offset, dtype=torch.float32) if needs_offset else None,
        weight=empty(*weight.permute(0, 2, 3, 1).shape) if needs_weight else None,
        mask=torch.empty_like(mask, dtype=torch.float32) if mask is not None and needs_mask else None,
    )
    native.deform_backward(
        input=input,
        offset=offset,
        weight=flat(weight),
        mask=mask,
        grad_output=grad,
        grads=grads,
        window=flatten(**window),
    )
    grad_weight = None if grads.weight is None else restore(grads.weight.permute(0, 3, 1, 2), weight)
    return [
        grads.input,
        grads.offset,
        grad_weight,
        grad.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None,
        grads.mask,
    ]
