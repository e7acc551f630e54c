"""A convolution with its BatchNorm folded in."""

from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.nn.joined import Joined
from steelblocks.ops import conv, joined_conv


def pack(layer: Any) -> None:
    """Lays a convolution's weight out as its device's kernel reads it. It keeps its shape, so no copy can go stale."""
    weight = layer.weight.data
    filters_last = weight.dtype == torch.float32 if weight.is_cpu else layer.groups == weight.shape[0] > 1
    if filters_last:
        layer.weight.data = weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    else:
        layer.weight.data = weight.contiguous(memory_format=torch.channels_last)


class FoldedConv(nn.Module):
    """activation(convolution(x) + bias) + skip, with the stride, padding, dilation and groups of `like`."""

    takes_skip = True

    def __init__(self, like: nn.Conv2d, weight: Tensor, bias: Tensor, activation: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.to(like.weight.dtype), requires_grad=False)
        self.bias = nn.Parameter(bias.to(like.weight.dtype), requires_grad=False)
        self.window, self.groups = (*like.stride, *like.padding, *like.dilation), like.groups
        self.activation = activation
        pack(self)

    def forward(self, x: Tensor | Joined, skip: Tensor | None = None) -> Tensor:
        if isinstance(x, Joined):
            return joined_conv.operation(*x.parts, self.weight, self.bias, scales=x.scales, activation=self.activation)[
                0
            ]
        return conv.operation(
            x, self.weight, self.bias, skip, window=self.window, groups=self.groups, activation=self.activation
        )[0]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        pack(super()._apply(*args, **kwargs))
        return self

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, stride={self.window[:2]}, activation={self.activation!r}"
