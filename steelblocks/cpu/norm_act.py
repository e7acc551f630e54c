from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, pixel_map, restore
from steelblocks.ops.activation import ACTIVATION_CODES

_NO_BRANCH = [None, None, None, 0.0]


def _branches(tensors: Sequence[Any], eps: Sequence[float]) -> list[Any]:
    """The map, weight, bias and eps of three branches, as both kernels take them."""
    arguments: list[Any] = []
    for index, value in enumerate(eps):
        input, weight, bias = tensors[5 * index : 5 * index + 3]
        arguments += pixel_map(input), dense(weight), dense(bias), float(value)
    return arguments + _NO_BRANCH * (3 - len(eps))


def forward(*tensors: Any, eps: Sequence[float], activation: str) -> list[Tensor]:
    first, skip = tensors[0], tensors[-1]
    n, channels, height, width = first.shape
    branches, statistics = _branches(tensors, eps), empty(len(eps), 2, channels)
    for index in range(len(eps)):
        mean, variance = tensors[5 * index + 3 : 5 * index + 5]
        if mean is None:
            native.batch_statistics(branches[4 * index], statistics, index)
        else:
            native.given_statistics(dense(mean), dense(variance), statistics, index)
    result = empty_image(n, channels, height, width, first.dtype)
    skip = None if skip is None else pixel_map(skip)
    native.norm_act_forward(*branches, statistics, ACTIVATION_CODES[activation], skip, result)
    return [restore(result, first), statistics]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], *tensors: Any, eps: Sequence[float], activation: str
) -> list[Tensor | None]:
    n, channels, height, width = grad.shape
    count = len(eps)
    batch = sum(1 << index for index in range(count) if tensors[5 * index + 3] is None)
    parameters = empty(count, 2, channels) if batch or any(needs[1::5]) or any(needs[2::5]) else None
    maps = [empty_image(n, channels, height, width, grad.dtype) if need else None for need in needs[:-1:5]]
    arguments = (*_branches(tensors, eps), extras[0], ACTIVATION_CODES[activation], batch, pixel_map(grad), parameters)
    native.norm_act_backward(*arguments, *maps, *[None] * (3 - count))
    rows = [None] * (2 * count) if parameters is None else parameters.view(-1, channels).unbind()
    return [*(g for i in range(count) for g in (maps[i], rows[2 * i], rows[2 * i + 1], None, None)), grad]
