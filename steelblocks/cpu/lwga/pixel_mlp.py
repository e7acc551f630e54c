from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, image, restore
from steelblocks.ops.lwga.pixel_mlp import Layers, parts_and_layers


def _network(parts: Sequence[Tensor], layers: Layers) -> list[Tensor | None]:
    """The arguments that both kernels begin with."""
    weights = layers.expand, layers.reduce, layers.weight, layers.bias
    return [*map(image, parts), *[None] * (4 - len(parts)), *map(dense, weights)]


def forward(*tensors: Any, eps: float, out_eps: float, gated: bool) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    n, channels, height, width = parts[0].shape
    result, statistics = empty_image(n, channels * len(parts), height, width), empty(2, layers.weight.shape[0])
    norm = dense(layers.mean), dense(layers.variance), eps, statistics
    ending = gated, image(layers.skip), *map(dense, layers[-4:]), out_eps
    native.pixel_mlp_forward(*_network(parts, layers), *norm, *ending, result)
    return [restore(result, parts[0]), statistics]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    *tensors: Any,
    eps: float,
    out_eps: float,
    gated: bool,
) -> list[Tensor | None]:
    parts, layers = parts_and_layers(tensors)
    parts_needed, needed = parts_and_layers(needs)
    n, channels, height, width = grad.shape
    grad_input = empty_image(n, channels, height, width) if any(parts_needed) else None
    grad_expand = empty(*layers.expand.shape) if needed.expand else None
    grad_reduce = empty(*layers.reduce.shape) if needed.reduce else None
    norm_grads = empty(*extras[0].shape)
    norm = layers.mean is None, eps, extras[0]
    native.pixel_mlp_backward(
        *_network(parts, layers), *norm, gated, image(grad), grad_input, grad_expand, grad_reduce, norm_grads
    )
    grad_parts = [None] * len(parts) if grad_input is None else grad_input.chunk(len(parts), 1)
    return [*grad_parts, grad_expand, *norm_grads.unbind(), None, None, grad_reduce, *[None] * 5]
