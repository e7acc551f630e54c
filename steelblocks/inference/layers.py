"""The layers that the rewrites work on, as plain PyTorch, and the algebra on their weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.inference.graph import Uncapturable
from steelblocks.ops import conv, norm_act
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.folding import Filters, Terms


class Geometry(NamedTuple):
    """Of a convolution. A linear layer has none."""

    size: tuple[int, ...]
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @property
    def window(self) -> tuple[int, ...]:
        return *self.stride, *self.padding, *self.dilation


POINTWISE = Geometry((1, 1))


def convolve(
    input: Tensor,
    filters: Filters,
    geometry: Geometry,
    activation: str = "none",
    skip: Tensor | None = None,
    skip_first: bool = False,
) -> Tensor:
    sums = conv.convolve_by_torch(input, *filters, geometry.window, geometry.groups)
    return conv.add_epilogue(sums, activation, skip, skip_first)


def linear(
    input: Tensor, filters: Filters, activation: str = "none", skip: Tensor | None = None, skip_first: bool = False
) -> Tensor:
    return conv.add_epilogue(F.linear(input, filters.weight.flatten(1), filters.bias), activation, skip, skip_first)


def normalise(input: Tensor, terms: Terms, activation: str = "none", skip: Tensor | None = None) -> Tensor:
    return norm_act.operation(input, *terms[:4], skip, eps=[terms.eps], activation=activation)[0]


def activate(input: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](input)


def filters_of(weight: Tensor, bias: Tensor | None) -> Filters:
    return Filters(weight if weight.dim() == 4 else weight[:, :, None, None], bias)


def terms_of(weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float) -> Terms:
    weight = torch.ones_like(mean) if weight is None else weight
    return Terms(weight, torch.zeros_like(mean) if bias is None else bias, mean, variance, eps)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rescaled(filters: Filters, how: str, operand: Tensor | float) -> Filters:
    """With the result's channels then put through "mul", "div", "add" or "sub"."""
    weight, apply = _widened(filters.weight), getattr(torch, how)
    bias = weight.new_zeros(len(weight)) if filters.bias is None else _widened(filters.bias)
    operand = torch.as_tensor(operand, dtype=weight.dtype, device=weight.device).flatten()
    if how in ("mul", "div"):
        weight = apply(weight, operand[:, None, None, None])
        if not weight.isfinite().all():  # its products would sum to NaN, where the model gives infinity
            raise Uncapturable("it scales a layer's result by infinity")
    return Filters(weight, apply(bias, operand))


def merged(filters: Filters, other: Filters, corner: Sequence[int]) -> Filters:
    """The sum of two convolutions, where the second's window lies in the first's from `corner` on."""
    weight, (top, left), (rows, columns) = _widened(filters.weight).clone(), corner, other.weight.shape[2:]
    weight[:, :, top : top + rows, left : left + columns] += other.weight
    biases = [_widened(bias) for bias in (filters.bias, other.bias) if bias is not None]
    return Filters(weight, sum(biases[1:], biases[0]) if biases else None)


def identity_like(filters: Filters, groups: int) -> Filters:
    weight = filters.weight
    return Filters(torch.eye(weight.shape[1], device=weight.device).repeat(groups, 1)[:, :, None, None], None)


def in_dtype(filters: Filters, dtype: torch.dtype) -> Filters:
    return Filters(filters.weight.to(dtype), None if filters.bias is None else filters.bias.to(dtype).contiguous())
