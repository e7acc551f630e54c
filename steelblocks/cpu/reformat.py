from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu.tensors import image, planes
from steelblocks.layout import is_channels_last


def forward(x: Tensor) -> list[Tensor]:
    return [planes(x) if is_channels_last(x) else image(x)]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor]:
    """In the format of `x`, which whatever made `x` will read fastest."""
    if is_channels_last(x):
        return [image(grad)]
    return [grad if grad.is_contiguous() else planes(grad)]
