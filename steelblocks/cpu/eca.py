"""ECA on csrc/cpu/eca.cpp, which takes either memory format as it is."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty
from steelblocks.layout import is_channels_last, memory_format


def _as(x: Tensor, like: Tensor) -> Tensor:
    dtype = like.dtype if like.dtype is torch.bfloat16 else torch.float32
    return x.to(dtype).contiguous(memory_format=memory_format(like))


def through_gates(grad_gates: Tensor, pooled: Tensor, weight: Tensor, area: int) -> tuple[Tensor, Tensor]:
    """From the gradient of the gates: what it adds to that of each pixel of a channel, and the weight's."""
    means, gates = pooled
    size = weight.shape[2]
    grad_logits = torch.ops.aten.sigmoid_backward(grad_gates, gates)
    # A mean's neighbours in the reverse order are the logits that it reaches.
    reached = F.pad(grad_logits, (size // 2, size // 2)).unfold(1, size, 1).flip(2)
    return (reached * weight).sum(2) / area, (reached * means[:, :, None]).sum((0, 1), keepdim=True)


def saved(input: Tensor, weight: Tensor) -> list[Tensor]:
    """The means and the gates."""
    return [input.new_empty(2, *input.shape[:2], dtype=torch.float32)]


def forward(input: Tensor, weight: Tensor) -> list[Tensor]:
    x = _as(input, input)
    result, pooled = torch.empty_like(x), empty(2, *x.shape[:2])
    native.eca_forward(
        input=x, weight=dense(weight), channels_last=is_channels_last(input), result=result, pooled=pooled
    )
    return [result, pooled]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], input: Tensor, weight: Tensor
) -> list[Tensor | None]:
    (pooled,), (needs_input, needs_weight), channels_last = extras, needs, is_channels_last(input)
    grad, gate_grad, input_grad = _as(grad, input), empty(*input.shape[:2]), None
    native.eca_gate_sums(input=_as(input, input), grad_output=grad, channels_last=channels_last, sums=gate_grad)
    offsets, weight_grad = through_gates(gate_grad, pooled, weight.float(), input.shape[2] * input.shape[3])
    if needs_input:
        _, gates = pooled
        input_grad = torch.empty_like(grad)
        native.eca_input_grad(
            grad_output=grad, gates=gates, offsets=offsets, channels_last=channels_last, grad_input=input_grad
        )
    return [input_grad, weight_grad if needs_weight else None]
