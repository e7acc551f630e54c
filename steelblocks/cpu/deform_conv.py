from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, flat, image, restore
from steelblocks.layout import is_channels_last
from steelblocks.ops.window import flatten, is_depthwise


class Gradients(NamedTuple):
    input: Tensor | None
    offset: Tensor | None
    weight: Tensor | None  # channels-last
    mask: Tensor | None


def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: Any
) -> list[Tensor]:
    n, _, height, width = offset.shape
    direct = is_depthwise(input, weight) and not is_channels_last(input)  # that kernel writes either format
    result = empty(n, weight.shape[0], height, width) if direct else empty_image(n, weight.shape[0], height, width)
    mask = None if mask is None else flat(mask)
    native.deform_forward(
        input=input.float(),
        offset=flat(offset),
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
    grad = flat(grad) if is_depthwise(input, weight) else image(grad)
    input, offset, mask = input.float(), flat(offset), None if mask is None else flat(mask)
    needs_input, needs_offset, needs_weight, needs_bias, needs_mask = needs
    grads = Gradients(
        input=torch.empty_like(input) if needs_input else None,
        offset=torch.empty_like(offset) if needs_offset else None,
        weight=empty(*weight.permute(0, 2, 3, 1).shape) if needs_weight else None,
        mask=torch.empty_like(mask) if mask is not None and needs_mask else None,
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
    return [grads.input, grads.offset, grad_weight, grad.sum((0, 2, 3)) if needs_bias else None, grads.mask]
