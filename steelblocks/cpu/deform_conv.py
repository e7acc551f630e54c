from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, flat, image, restore
from steelblocks.layout import is_channels_last
from steelblocks.ops.window import flatten, is_depthwise


def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: Any
) -> list[Tensor]:
    n, _, height, width = offset.shape
    direct = is_depthwise(input, weight) and not is_channels_last(input)  # that kernel writes either format
    result = empty(n, weight.shape[0], height, width) if direct else empty_image(n, weight.shape[0], height, width)
    mask = None if mask is None else flat(mask)
    native.deform_forward(input.float(), flat(offset), flat(weight), dense(bias), mask, result, *flatten(**window))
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
    grad_input = torch.empty_like(input) if needs[0] else None
    grad_offset = torch.empty_like(offset) if needs[1] else None
    grad_weight = empty(*weight.permute(0, 2, 3, 1).shape) if needs[2] else None
    grad_mask = torch.empty_like(mask) if mask is not None and needs[4] else None
    native.deform_backward(
        input, offset, flat(weight), mask, grad, grad_input, grad_offset, grad_weight, grad_mask, *flatten(**window)
    )
    if grad_weight is not None:
        grad_weight = restore(grad_weight.permute(0, 3, 1, 2), weight)
    return [grad_input, grad_offset, grad_weight, grad.sum((0, 2, 3)) if needs[3] else None, grad_mask]
