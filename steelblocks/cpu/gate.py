from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, pixel_map, restore


def _empty_like(x: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    return empty_image(n, channels, height, width, x.dtype)


def forward(skip: Tensor, value: Tensor, logits: Tensor) -> list[Tensor]:
    result = _empty_like(skip)
    native.gate_forward(pixel_map(skip), pixel_map(value), pixel_map(logits), result)
    return [restore(result, skip)]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], skip: Tensor, value: Tensor, logits: Tensor
) -> list[Tensor | None]:
    grads = [_empty_like(x) if need else None for x, need in zip((value, logits), needs[1:], strict=True)]
    native.gate_backward(pixel_map(grad), pixel_map(value), pixel_map(logits), *grads)
    return [grad, *grads]
