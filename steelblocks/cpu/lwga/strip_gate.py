from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.cpu import native, norm_act
from steelblocks.cpu.tensors import dense, empty, empty_image, image, restore
from steelblocks.ops.lwga.strip_gate import empty_coarse


def forward(x: Tensor, strips: Tensor, *norm: Any, eps: float) -> list[Tensor]:
    n, channels, height, width = x.shape
    pixels, blurred, filtered = image(x), empty_coarse(x), empty_coarse(x)
    native.strip_filter(pixels, dense(strips), blurred, filtered)
    gate, statistics = norm_act.forward(filtered, *norm, None, eps=[eps], activation="sigmoid")
    result = empty_image(n, channels, height, width)
    native.apply_coarse_gate(pixels, gate, result)
    return [restore(result, x), statistics, blurred, filtered, gate]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, strips: Tensor, *norm: Any, eps: float
) -> list[Tensor | None]:
    n, channels, height, width = x.shape
    statistics, blurred, filtered, gate = extras
    x, grad, grad_gate = image(x), image(grad), torch.empty_like(gate)
    native.coarse_gate_grad(x, grad, grad_gate)
    grad_filtered, *norm_grads, _ = norm_act.backward(
        grad_gate, [statistics], [True, *needs[2:], False], filtered, *norm, None, eps=[eps], activation="sigmoid"
    )
    grad_x = empty_image(n, channels, height, width) if needs[0] else None
    grad_strips = empty(*strips.shape) if needs[1] else None
    native.strip_gate_backward(x, dense(strips), blurred, gate, grad_filtered, grad, grad_x, grad_strips)
    return [grad_x, grad_strips, *norm_grads]
