"""x + unpool(K(pool(x))), where K is a selective-kernel unit: the context branch of the "conv" mode, before its norm.

After x come the weight and the bias of each of `Layers`, in that order. Only Triton has kernels for the whole; the CPU
back end chains its own for the steps. For backward the kernels add `Saved`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.lwga import blend, pool, unpool
from steelblocks.ops.operation import Operation
from steelblocks.ops.track import KERNEL_DTYPES

NEAR_SIZE, FAR_SIZE, FAR_DILATION, SELECT_SIZE = 5, 7, 3, 7


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor


class Layers(NamedTuple):
    """K's convolutions, in the order in which they run."""

    project_in: Any
    near: Any
    far: Any
    reduce_near: Any
    reduce_far: Any
    select: Any
    expand: Any
    project_out: Any


class Saved(NamedTuple):
    """All but the taps are N×H×W×channels at the pooled size."""

    pooled: Tensor
    hidden: Tensor  # before the activation
    features: Tensor
    near: Tensor
    far: Tensor
    gated: Tensor  # the input of `project_out`
    near_reduced: Tensor
    far_reduced: Tensor
    blended: Tensor
    winners: Tensor  # the corner of each window that held its maximum
    summary: Tensor  # the mean and the maximum over both reduced maps' channels, and both again
    gates: Tensor
    holders: Tensor  # the first channel that held that maximum
    taps: Tensor  # the weights of `near`, `far` and `select`, each as window × channels


def layers_of(tensors: Sequence[Any]) -> Layers:
    return Layers(*map(Layer, tensors[::2], tensors[1::2]))


def weight_shapes(channels: int) -> Layers:
    half = channels // 2
    square, narrowing = (channels, channels, 1, 1), (half, channels, 1, 1)
    near, far = (channels, 1, NEAR_SIZE, NEAR_SIZE), (channels, 1, FAR_SIZE, FAR_SIZE)
    select = 2, 2, SELECT_SIZE, SELECT_SIZE
    return Layers(square, near, far, narrowing, narrowing, select, (channels, half, 1, 1), square)


def unit(x: Tensor, layers: Layers, activation: str) -> Tensor:
    """K in plain PyTorch."""

    def conv(layer: Layer, x: Tensor, dilation: int = 1) -> Tensor:
        weight, bias = layer.weight.to(x.dtype), layer.bias if layer.bias is None else layer.bias.to(x.dtype)
        return F.conv2d(x, weight, bias, 1, dilation * (weight.shape[2] // 2), dilation, x.shape[1] // weight.shape[1])

    features = ACTIVATIONS[activation](conv(layers.project_in, x))
    near = conv(layers.near, features)
    reduced = conv(layers.reduce_near, near), conv(layers.reduce_far, conv(layers.far, near, FAR_DILATION))
    blended = blend.blend_with(lambda summary: conv(layers.select, summary), *reduced)
    return conv(layers.project_out, features * conv(layers.expand, blended))


def reference(x: Tensor, *tensors: Tensor, activation: str) -> list[Tensor]:
    return unpool.reference(x, unit(pool.reference(x)[0], layers_of(tensors), activation))


def empty_saved(x: Tensor) -> Saved:
    n, channels, height, width = x.shape
    pixels = n, pool.pooled_size(height), pool.pooled_size(width)
    whole, half = (*pixels, channels), (*pixels, channels // 2)
    maps = [x.new_empty(shape) for shape in (whole,) * 6 + (half,) * 3]
    maps.append(x.new_empty(whole, dtype=torch.uint8))
    maps += [x.new_empty((*pixels, lanes), dtype=torch.float32) for lanes in (4, 2)]
    maps.append(x.new_empty(pixels, dtype=torch.int32))
    maps.append(x.new_empty((NEAR_SIZE**2 + FAR_SIZE**2) * channels + 4 * SELECT_SIZE**2, dtype=torch.float32))
    return Saved(*maps)


def _outputs(x: Tensor, *_: Tensor, activation: str) -> list[Tensor]:
    return [empty_map(x, *x.shape), *empty_saved(x)]


def _refusal(x: Tensor, *tensors: Any, activation: str) -> str | None:
    """Wrong arguments go to torch, for its error messages."""
    if x.dim() != 4 or x.shape[1] % 2:
        return "the input is not a batch of maps with an even number of channels"
    device = x.device
    if not all(t is not None and t.dtype in KERNEL_DTYPES and t.device == device for t in tensors):
        return "a weight or a bias is missing, or has another device or dtype than the kernels take"
    layers = zip(tensors[::2], tensors[1::2], weight_shapes(x.shape[1]), strict=True)
    fit = all(weight.shape == shape and bias.shape == shape[:1] for weight, bias, shape in layers)
    return None if fit else "a layer has another shape"


def _flops(x: Tensor, *tensors: Tensor, activation: str) -> int:
    pixels = x.shape[0] * pool.pooled_size(x.shape[2]) * pool.pooled_size(x.shape[3])
    return 2 * pixels * sum(weight.numel() for weight in tensors[::2])


operation = Operation("selective_kernel", "str activation", reference, _outputs, _refusal, _flops)


def is_fused(x: Tensor) -> bool:
    """Whether to gather the weights for `operation` at all. Elsewhere the unit's layers run one by one."""
    return bool(operation.candidates(x))
