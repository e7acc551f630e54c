"""x plus values at the places of its maxima, on the kernels of `pool`."""

from collections.abc import Sequence

from torch import Tensor

from .pool import add_at_maxima, read_at_maxima


def forward(x: Tensor, values: Tensor) -> list[Tensor]:
    return [add_at_maxima(x, values, True)]


def backward(
    grad_output: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, values: Tensor
) -> list[Tensor | None]:
    return [grad_output, read_at_maxima(x, grad_output) if needs[1] else None]
