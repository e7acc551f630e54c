"""skip + value ⊙ σ(logits), and its gradients: one launch each, a tile to a program."""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map

from .activation import sigmoid
from .launch import kernel
from .tiles import WARPS, load, locate, program_share, store, tile_maps


@kernel
def _gate_forward(result, skip, value, logits, pixels: tl.int64, TILE: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, pixels, TILE)
    store(result, place, load(skip, place) + load(value, place) * sigmoid(load(logits, place)))


@kernel
def _gate_backward(value, logits, grad, grad_value, grad_logits, pixels: tl.int64, TILE: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, pixels, TILE)
    logit = load(logits, place)
    gated_grad = load(grad, place) * sigmoid(logit)
    if grad_value is not None:
        store(grad_value, place, gated_grad)
    if grad_logits is not None:
        store(grad_logits, place, gated_grad * load(value, place) * sigmoid(-logit))  # 1 − σ would cancel near 1


def forward(skip: Tensor, value: Tensor, logits: Tensor) -> list[Tensor]:
    result = empty_map(skip, *skip.shape)
    tiling, views = tile_maps((result, skip, value, logits))
    _gate_forward[tiling.grid](*views, tiling.pixels, tiling.tile, num_warps=WARPS)
    return [result]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], skip: Tensor, value: Tensor, logits: Tensor
) -> list[Tensor | None]:
    grads = [empty_map(x, *x.shape) if need else None for x, need in ((value, needs[1]), (logits, needs[2]))]
    if needs[1] or needs[2]:
        tiling, views = tile_maps((value, logits, grad, *grads))
        _gate_backward[tiling.grid](*views, tiling.pixels, tiling.tile, num_warps=WARPS)
    return [grad if needs[0] else None, *grads]
