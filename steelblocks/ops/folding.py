"""BatchNorm in evaluation mode, folded into the convolution before it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Filters(NamedTuple):
    weight: Any  # a tensor, or what a back end has packed it into
    bias: Tensor | None


class Terms(NamedTuple):
    """A BatchNorm's."""

    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor
    variance: Tensor
    eps: float


def fold(filters: Filters, norm: Terms) -> Filters:
    """In fp32 at least."""
    scale = (norm.variance.to(torch.promote_types(norm.variance.dtype, torch.float32)) + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    shift = scale * (-norm.mean if filters.bias is None else filters.bias - norm.mean)
    return Filters(filters.weight * scale[:, None, None, None], shift if norm.bias is None else shift + norm.bias)
