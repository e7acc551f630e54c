from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, pixel_map, restore


def _empty_like(x: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    return empty_image(n, channels, height, width, x.dtype)


def forward(skip: Tensor, value: Tensor, logits: Tensor) -> list[Tensor]:
    result = _empty_like(skip)
    native.gate_forward(skip=pixel_map(skip), value=pixel_map(value), logits=pixel_map(logits), result=result)
    return [restore(result, skip)]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], skip: Tensor, value: Tensor, logits: Tensor
) -> list[Tensor | None]:
    _, needs_value, needs_logits = needs
    grad_value = _empty_like(value) if needs_value else None
    grad_logits = _empty_like(logits) if needs_logits else None
    native.gate_backward(
        grad_output=pixel_map(grad),
        value=pixel_map(value),
        logits=pixel_map(logits),
        grad_value=grad_value,
        grad_logits=grad_logits,
    )
    return [grad, grad_value, grad_logits]
