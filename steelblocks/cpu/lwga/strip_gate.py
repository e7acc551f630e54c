from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.cpu import native, norm_act
from steelblocks.cpu.tensors import dense, empty, empty_image, readable_image, restore
from steelblocks.ops.lwga.strip_gate import coarse_size


def forward(x: Tensor, strips: Tensor, *norm: Any, eps: float) -> list[Tensor]:
    n, channels, height, width = x.shape
    coarse = n, channels, coarse_size(height), coarse_size(width)
    pixels, blurred, filtered = readable_image(x), empty_image(*coarse), empty_image(*coarse)
    native.strip_filter(input=pixels, strips=dense(strips), blurred=blurred, filtered=filtered)
    gate, statistics = norm_act.forward(filtered, *norm, None, eps=[eps], activation="sigmoid")
    result = empty_image(n, channels, height, width, pixels.dtype)
    native.apply_coarse_gate(input=pixels, gate=gate, result=result)
    return [restore(result, x), statistics, blurred, filtered, gate]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, strips: Tensor, *norm: Any, eps: float
) -> list[Tensor | None]:
    n, channels, height, width = x.shape
    statistics, blurred, filtered, gate = extras
    needs_x, needs_strips, *needs_norm = needs
    x = readable_image(x)
    grad, grad_gate = readable_image(grad, x), torch.empty_like(gate)
    native.coarse_gate_grad(input=x, grad_output=grad, grad_gate=grad_gate)
    grad_filtered, *norm_grads, _ = norm_act.backward(
        grad_gate, [statistics], [True, *needs_norm, False], filtered, *norm, None, eps=[eps], activation="sigmoid"
    )
    grad_x = empty_image(n, channels, height, width, x.dtype) if needs_x else None
    grad_strips = empty(*strips.shape) if needs_strips else None
    native.strip_gate_backward(
        input=x,
        strips=dense(strips),
        blurred=blurred,
        gate=gate,
        grad_filtered=grad_filtered,
        grad_output=grad,
        grad_input=grad_x,
        grad_strips=grad_strips,
    )
    return [grad_x, grad_strips, *norm_grads]
