"""Calls of LWGA's operations on random arguments. Each builder gives a function and then its arguments."""

import math

import torch

from steelblocks.ops.lwga import attention, blend, pixel_mlp, pool, selective_kernel, strip_gate, unpool
from tests.maps import feature_map, laid_out


class Call:
    def __init__(self, operation, **options):
        self.operation, self.options = operation, options

    def __call__(self, *tensors):
        return self.operation(*tensors, **self.options)[0]


def weights(*shape, spread=1.0, grad=True):
    return (torch.randn(shape) * spread).requires_grad_(grad)


def norm(channels, batch, grad=True):
    statistics = [None, None] if batch else [torch.randn(channels) * 0.3, torch.rand(channels) + 0.5]
    return [weights(channels, grad=grad), weights(channels, grad=grad), *statistics]


def tied_map(*shape, dtype=torch.float32, layout="channels_last"):
    """Few distinct values, so that most maxima are ties."""
    return laid_out(torch.randint(-2, 2, shape).to(dtype), layout).requires_grad_()


def mlp_call(shape, ending="none", batch=True, learns=True, activation="gelu", **values):
    """`ending` is "gate" on one part, or "none" or "skip" on four."""
    parts = [feature_map(*shape, **values) for _ in range(1 if ending == "gate" else 4)]
    channels = shape[1] * len(parts)
    hidden = channels * (4 if ending == "gate" else 2)
    expand = weights(hidden, channels, 1, 1, spread=channels**-0.5, grad=learns)
    reduce = weights(channels, hidden, 1, 1, spread=hidden**-0.5, grad=learns)
    tail = [feature_map(shape[0], channels, *shape[2:], **values), *norm(channels, False)] if ending == "skip" else []
    layers = pixel_mlp.Layers(expand, *norm(hidden, batch, learns), reduce, *tail)
    return (
        Call(pixel_mlp.operation, eps=1e-3, out_eps=0.1, gated=ending == "gate", activation=activation),
        *parts,
        *layers,
    )


def strips_call(shape, batch=True, learns=True, make=feature_map, **values):
    strips = weights(shape[1], 4, 33, spread=0.2, grad=learns)
    return Call(strip_gate.operation, eps=1e-3), make(*shape, **values), strips, *norm(shape[1], batch, learns)


def attention_call(shape, **values):
    return Call(attention.operation), feature_map(shape[0], 3 * shape[1], *shape[2:], **values)


def pool_call(shape, make=feature_map, **values):
    return Call(pool.operation), make(*shape, **values)


def unpool_call(shape, make=feature_map, **values):
    small = *shape[:2], max(1, shape[2] // 2), max(1, shape[3] // 2)
    return Call(unpool.operation), make(*shape, **values), feature_map(*small, **values)


def selective_call(shape, make=feature_map, learns=True, weight_layout="channels_last", activation="gelu", **values):
    tensors = []
    for size in selective_kernel.weight_shapes(shape[1]):
        weight = laid_out(torch.randn(size) * math.prod(size[1:]) ** -0.5, weight_layout)
        tensors += weight.requires_grad_(learns), weights(size[0], spread=0.5, grad=learns)
    return Call(selective_kernel.operation, activation=activation), make(*shape, **values), *tensors


def blend_call(shape, make=feature_map, **values):
    maps = make(*shape, **values), make(*shape, **values)
    return Call(blend.operation), *maps, weights(2, 2, 7, 7, spread=0.1), weights(2)
