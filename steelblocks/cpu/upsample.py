from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, pixel_map, readable


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    pixels = pixel_map(readable(x))
    result = empty_image(n, channels, 2 * height, 2 * width, pixels.dtype)
    native.upsample_forward(input=pixels, result=result)
    return [result]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    pixels = pixel_map(readable(grad))
    grad_input = empty_image(n, channels, height, width, pixels.dtype)
    native.upsample_backward(grad_output=pixels, grad_input=grad_input)
    return [grad_input]
