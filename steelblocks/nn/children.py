"""Reads a block's children for an operation that is to stand in for calling them.

Each reader gives None for a child that must be called: one that is hooked, subclassed, replaced or set otherwise.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steelblocks._torch import is_stock, running_buffers, weight_and_bias
from steelblocks.tracing import is_exporting

__all__ = ["Conv", "NormTensors", "is_stock", "read_centred", "read_conv", "read_norm"]

# Weight, bias, mean and variance. The last two are None where the batch's are to be used.
NormTensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


class Conv(NamedTuple):
    """In the order in which `conv2d` takes them."""

    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def read_conv(conv: Any) -> Conv | None:
    """An `nn.Conv2d` that pads with zeros, and has its window in pairs."""
    if not is_stock(conv, nn.Conv2d) or conv.padding_mode != "zeros":
        return None
    stride, padding, dilation = conv.stride, conv.padding, conv.dilation
    if type(stride) is type(padding) is type(dilation) is tuple and len(stride) == len(padding) == len(dilation) == 2:
        return Conv(*weight_and_bias(conv), stride, padding, dilation, conv.groups)
    return None


def read_centred(
    conv: Any, size: int = 1, dilation: int = 1, depthwise: bool = False, stride: int = 1, bias: bool = False
) -> Conv | None:
    """A convolution of exactly this kind, with the padding that keeps the map's size at stride 1."""
    found = read_conv(conv)
    if found is None or conv.kernel_size != (size, size) or (found.bias is not None) != bias:
        return None
    padding, window = dilation * (size // 2), (found.stride, found.padding, found.dilation)
    fits = window == ((stride, stride), (padding, padding), (dilation, dilation))
    return found if fits and found.groups == (conv.out_channels if depthwise else 1) else None


def read_norm(norm: Any) -> NormTensors | None:
    """An affine `nn.BatchNorm2d` that has all of its running statistics, or keeps none.

    An exported graph is to hold the module's own operator, and no test of a size.
    """
    if not is_stock(norm, nn.BatchNorm2d) or is_exporting():
        return None
    (weight, bias), (mean, variance, batches) = weight_and_bias(norm), running_buffers(norm)
    if weight is None or bias is None:
        return None
    if mean is None or variance is None or batches is None:
        keeps_some = norm.track_running_stats or norm.running_mean is not None or norm.running_var is not None
        return None if keeps_some else (weight, bias, None, None)
    if norm.training:
        return weight, bias, None, None
    if torch.is_grad_enabled():  # autograd saves them, and a training call may update them before backward
        return weight, bias, mean.clone(), variance.clone()
    return weight, bias, mean, variance
