from collections.abc import Sequence

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, pixel_map, restore


def _pixels(x: Tensor) -> Tensor:
    return pixel_map(x.float() if x.dtype == torch.float16 else x)


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    pixels = _pixels(x)
    result = empty_image(n, 4 * channels, height, width, pixels.dtype)
    native.pool_pyramid_forward(input=pixels, result=result)
    return [restore(result, x)]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    pixels = _pixels(x)
    grad_input = empty_image(n, channels, height, width, pixels.dtype)
    native.pool_pyramid_backward(input=pixels, grad_output=_pixels(grad), grad_input=grad_input)
    return [grad_input]
