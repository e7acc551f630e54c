from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty, empty_image, pixel_map, restore
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.norm_act import branches_of


class BatchNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    mean: Tensor | None  # None for the batch's
    variance: Tensor | None
    eps: float


class Branch(NamedTuple):
    input: Tensor
    norm: BatchNorm


def _branches(tensors: Sequence[Any], eps: Sequence[float]) -> list[Branch]:
    """It runs in every call, where `branches_of` would cost half a microsecond for each branch."""
    return [
        Branch(pixel_map(input), BatchNorm(weight, bias, mean, variance, own_eps))
        for own_eps, input, weight, bias, mean, variance in zip(eps, *[iter(tensors)] * 5, strict=False)
    ]


def forward(*tensors: Any, eps: Sequence[float], activation: str) -> list[Tensor]:
    first, skip = tensors[0], tensors[-1]
    n, channels, height, width = first.shape
    result, statistics = empty_image(n, channels, height, width, first.dtype), empty(len(eps), 2, channels)
    native.norm_act_forward(
        branches=_branches(tensors, eps),
        statistics=statistics,
        activation=ACTIVATION_CODES[activation],
        skip=None if skip is None else pixel_map(skip),
        result=result,
    )
    return [restore(result, first), statistics]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], *tensors: Any, eps: Sequence[float], activation: str
) -> list[Tensor | None]:
    n, channels, height, width = grad.shape
    (statistics,), needed = extras, branches_of(needs)
    parameter_grads = empty(2 * len(eps), channels) if any(own.weight or own.bias for own in needed) else None
    grad_inputs = [empty_image(n, channels, height, width, grad.dtype) if own.input else None for own in needed]
    native.norm_act_backward(
        branches=_branches(tensors, eps),
        statistics=statistics,
        activation=ACTIVATION_CODES[activation],
        grad_output=pixel_map(grad),
        parameter_grads=parameter_grads,
        grad_inputs=grad_inputs,
    )
    rows = iter(() if parameter_grads is None else parameter_grads.unbind())
    grads: list[Tensor | None] = []
    for grad_input in grad_inputs:
        grad_weight, grad_bias = next(rows, None), next(rows, None)
        grads += grad_input, grad_weight, grad_bias, None, None
    return [*grads, grad]
