from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu.lwga.pool import add_at_maxima, read_at_maxima
from steelblocks.cpu.tensors import restore


def forward(x: Tensor, values: Tensor) -> list[Tensor]:
    return [restore(add_at_maxima(x, values, True), x)]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, values: Tensor
) -> list[Tensor | None]:
    _, needs_values = needs
    return [grad, read_at_maxima(x, grad) if needs_values else None]
