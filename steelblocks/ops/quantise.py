"""The arithmetic of INT8: maps in unsigned codes, and weights in signed ones.

A range is 2×C: each channel's lowest and highest value. An encoding is 2×C too: each channel's step, and the code of
zero. A layer takes its input's steps into its weights, so that every channel can have its own at no cost.
"""

import torch
from torch import Tensor

from steelblocks.ops.folding import Filters


def encoding_for(extremes: Tensor) -> Tensor:
    """Each channel gets the geometric mean of its own range and the whole map's.

    Its own alone would clip what calibration has not seen, and would spread the weights that read it too widely.
    """
    reach = torch.stack([-extremes[0], extremes[1]]).clamp(min=0)
    widest = reach.amax(1, keepdim=True)
    below, above = (reach.maximum(widest / 64) * widest).sqrt()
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


def quantised(filters: Filters, encoding: Tensor, limit: int = 127) -> tuple[Filters, Tensor]:
    """Integer weights within ±limit, a bias and a scale, so that the layer is scale · (weights ∗ codes) + bias."""
    step, zero = (by_weight(row, filters.weight) for row in encoding)
    weight = filters.weight * step
    scale = (weight.abs().amax((1, 2, 3)) / limit).clamp(min=1e-35)
    weight = (weight / scale[:, None, None, None]).round()
    bias = -(scale * (weight.double() * zero).sum((1, 2, 3))).float()
    return Filters(weight, bias if filters.bias is None else bias + filters.bias), scale
