from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, image, restore
from steelblocks.ops.lwga.pool import pooled_size


def read_at_maxima(x: Tensor, source: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    result = empty_image(n, channels, pooled_size(height), pooled_size(width))
    native.read_at_maxima(input=image(x), source=image(source), result=result)
    return result


def add_at_maxima(x: Tensor, values: Tensor, onto_input: bool) -> Tensor:
    n, channels, height, width = x.shape
    result = empty_image(n, channels, height, width)
    native.add_at_maxima(input=image(x), values=image(values), onto_input=onto_input, result=result)
    return result


def forward(x: Tensor) -> list[Tensor]:
    pixels = image(x)
    return [restore(read_at_maxima(pixels, pixels), x)]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor | None]:
    return [add_at_maxima(x, grad, False)]
