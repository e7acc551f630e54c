"""The arithmetic of INT8: maps in unsigned codes, and weights in signed ones.

A range is 2×C: each channel's lowest and highest value. An encoding is 2×C too: each channel's step, and the code of
zero. A layer takes its input's steps into its weights, so that every channel can have its own at no cost.
"""

import torch
from torch import Tensor

from steelblocks.ops.folding import Filters


def reach_of(extremes: Tensor) -> Tensor:
    """How far codes go below and above zero: the geometric mean of a channel's own range and the whole map's.

    Its own alone would clip what calibration has not seen, and would spread the weights that read it too widely.
    """
    reach = torch.stack([-extremes[0], extremes[1]]).clamp(min=0)
    widest = reach.amax(1, keepdim=True)
    return (reach.maximum(widest / 16) * widest).sqrt()


def encoding_for(extremes: Tensor) -> Tensor:
    below, above = reach_of(extremes)
    step = ((below + above) / 255).clamp(min=1e-20)
    return torch.stack([step, (below / step).round()])


def rounded(x: Tensor, encoding: Tensor) -> Tensor:
    """A map's values, as 8 bits keep them."""
    step, zero = encoding[:, :, None, None]
    return ((x / step + zero).round().clamp(0, 255) - zero) * step


def by_weight(values: Tensor, weight: Tensor) -> Tensor:
    """A value for each input channel, laid over a weight in any groups."""
    groups = values.view(-1, weight.shape[1])
    return groups.repeat_interleave(len(weight) // len(groups), 0)[:, :, None, None]


def _balanced(codes: Tensor, exact: Tensor) -> Tensor:
    """Rounds the closest calls of each row the other way, until its errors sum to less than a half."""
    error = exact - codes
    excess = error.sum(-1, keepdim=True).round()
    closest = (error * excess.sign()).topk(int(excess.abs().max())).indices
    return codes.scatter_add(-1, closest, excess.sign() * (torch.arange(closest.shape[-1]) < excess.abs()))


def integer_weights(weight: Tensor, limit: int, least_scale: Tensor | float = 1e-35) -> tuple[Tensor, Tensor]:
    """Within ±limit, and each filter's scale.

    Neighbouring pixels are alike, and most channels have a positive mean. So the rounding errors are made to cancel,
    within each window and then within each filter.
    """
    scale = (weight.abs().amax((1, 2, 3)) / limit).maximum(torch.as_tensor(least_scale))
    exact = (weight / scale[:, None, None, None]).flatten(2)
    codes = _balanced(_balanced(exact.round(), exact).flatten(1), exact.flatten(1))
    return codes.clamp(-limit, limit).view(weight.shape), scale


def quantised(filters: Filters, encoding: Tensor, limit: int = 127) -> tuple[Filters, Tensor]:
    """Integer weights within ±limit, a bias and a scale, so that the layer is scale · (weights ∗ codes) + bias."""
    step, zero = (by_weight(row, filters.weight) for row in encoding)
    weight, scale = integer_weights(filters.weight * step, limit)
    bias = -(scale * (weight.double() * zero).sum((1, 2, 3))).float()
    return Filters(weight, bias if filters.bias is None else bias + filters.bias), scale
