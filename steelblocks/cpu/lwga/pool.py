from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, readable_image, restore
from steelblocks.ops.lwga.pool import pooled_size


def read_at_maxima(x: Tensor, source: Tensor) -> Tensor:
    x = readable_image(x)
    n, channels, height, width = x.shape
    result = empty_image(n, channels, pooled_size(height), pooled_size(width), x.dtype)
    native.read_at_maxima(input=x, source=readable_image(source, x), result=result)
    return result


def add_at_maxima(x: Tensor, values: Tensor, onto_input: bool) -> Tensor:
    x = readable_image(x)
    n, channels, height, width = x.shape
    result = empty_image(n, channels, height, width, x.dtype)
    native.add_at_maxima(input=x, values=readable_image(values, x), onto_input=onto_input, result=result)
    return result


def forward(x: Tensor) -> list[Tensor]:
    pixels = readable_image(x)
    return [restore(read_at_maxima(pixels, pixels), x)]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor | None]:
    return [add_at_maxima(x, grad, False)]
