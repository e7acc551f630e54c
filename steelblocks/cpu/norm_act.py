from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty, empty_image, pixel_map, restore
from steelblocks.ops.activation import ACTIVATION_CODES

_NO_BRANCH = [None, None, None, None, None, 0.0]


def _branches(tensors: Sequence[Any], eps: Sequence[float]) -> list[Any]:
    """The five tensors and the eps of three branches, as both kernels take them."""
    arguments: list[Any] = []
    for index, value in enumerate(eps):
        arguments += pixel_map(tensors[5 * index]), *tensors[5 * index + 1 : 5 * index + 5], float(value)
    return arguments + _NO_BRANCH * (3 - len(eps))


def forward(*tensors: Any, eps: Sequence[float], activation: str) -> list[Tensor]:
    first, skip = tensors[0], tensors[-1]
    n, channels, height, width = first.shape
    result, statistics = empty_image(n, channels, height, width, first.dtype), empty(len(eps), 2, channels)
    skip = None if skip is None else pixel_map(skip)
    native.norm_act_forward(*_branches(tensors, eps), statistics, ACTIVATION_CODES[activation], skip, result)
    return [restore(result, first), statistics]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], *tensors: Any, eps: Sequence[float], activation: str
) -> list[Tensor | None]:
    n, channels, height, width = grad.shape
    count = len(eps)
    parameters = empty(2 * count, channels) if any(needs[1::5]) or any(needs[2::5]) else None
    maps = [empty_image(n, channels, height, width, grad.dtype) if need else None for need in needs[:-1:5]]
    arguments = (*_branches(tensors, eps), extras[0], ACTIVATION_CODES[activation], pixel_map(grad), parameters)
    native.norm_act_backward(*arguments, *maps, *[None] * (3 - count))
    grads: list[Tensor | None] = [None] * len(tensors)
    grads[::5] = *maps, grad
    if parameters is not None:
        rows = parameters.unbind()
        grads[1::5], grads[2::5] = rows[::2], rows[1::2]
    return grads
