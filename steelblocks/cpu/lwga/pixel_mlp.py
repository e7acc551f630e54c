from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.norm_act import BatchNorm
from steelblocks.cpu.tensors import dense, empty, empty_image, pixel_map, readable_image, restore
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.lwga.pixel_mlp import Layers, parts_and_layers


class Network(NamedTuple):
    expand: Tensor
    norm: BatchNorm
    activation: int
    reduce: Tensor


class Residual(NamedTuple):
    skip: Tensor
    norm: BatchNorm


class Gradients(NamedTuple):
    input: Tensor | None
    expand: Tensor | None
    norm: Tensor  # of its weight, then of its bias
    reduce: Tensor | None


def _network(layers: Layers, eps: float, activation: str) -> Network:
    norm = BatchNorm(dense(layers.weight), dense(layers.bias), dense(layers.mean), dense(layers.variance), eps)
    return Network(dense(layers.expand), norm, ACTIVATION_CODES[activation], dense(layers.reduce))


def _residual(layers: Layers, eps: float) -> Residual | None:
    if layers.skip is None:
        return None
    mean, variance = dense(layers.out_mean), dense(layers.out_variance)
    return Residual(
        pixel_map(layers.skip), BatchNorm(dense(layers.out_weight), dense(layers.out_bias), mean, variance, eps)
    )


def forward(*tensors: Any, eps: float, out_eps: float, gated: bool, activation: str) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    n, channels, height, width = parts[0].shape
    result = empty_image(n, channels * len(parts), height, width, parts[0].dtype)
    statistics = empty(2, layers.weight.shape[0])
    native.pixel_mlp_forward(
        parts=[*map(readable_image, parts)],
        network=_network(layers, eps, activation),
        gated=gated,
        residual=_residual(layers, out_eps),
        statistics=statistics,
        result=result,
    )
    return [restore(result, parts[0]), statistics]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    *tensors: Any,
    eps: float,
    out_eps: float,
    gated: bool,
    activation: str,
) -> list[Tensor | None]:
    parts, layers = parts_and_layers(tensors)
    parts_needed, needed = parts_and_layers(needs)
    n, channels, height, width = grad.shape
    (statistics,) = extras
    grads = Gradients(
        input=empty_image(n, channels, height, width, parts[0].dtype) if any(parts_needed) else None,
        expand=empty(*layers.expand.shape) if needed.expand else None,
        norm=empty(*statistics.shape),
        reduce=empty(*layers.reduce.shape) if needed.reduce else None,
    )
    native.pixel_mlp_backward(
        parts=[*map(readable_image, parts)],
        network=_network(layers, eps, activation),
        gated=gated,
        statistics=statistics,
        grad_output=readable_image(grad),
        grads=grads,
    )
    grad_parts = [None] * len(parts) if grads.input is None else grads.input.chunk(len(parts), 1)
    grad_weight, grad_bias = grads.norm.unbind()
    return [*grad_parts, *Layers(grads.expand, grad_weight, grad_bias, None, None, grads.reduce)]  # type: ignore[arg-type]
