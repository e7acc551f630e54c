"""g₁ ⊙ near + g₂ ⊙ far, where (g₁, g₂) = σ(7×7 convolution of the channel mean and maximum of [near, far]).

The tensors are the two maps, the 2×2×7×7 weight and the bias. For backward the kernels add an N×4×H×W fp32 tensor of
the mean, the maximum and the two gates. The maximum's gradient goes to the first channel that holds it.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation


def blend_with(conv: Callable[[Tensor], Tensor], near: Tensor, far: Tensor) -> Tensor:
    """The operation in plain PyTorch, around any convolution."""
    both = torch.cat([near, far], 1)
    gates = conv(torch.cat([both.mean(1, keepdim=True), both.max(1, keepdim=True).values], 1)).sigmoid()
    return gates[:, :1] * near + gates[:, 1:] * far


def reference(near: Tensor, far: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    def conv(summary: Tensor) -> Tensor:
        return F.conv2d(summary, weight.to(summary.dtype), bias.to(summary.dtype), padding=3)

    return [blend_with(conv, near, far).to(near.dtype)]


def _outputs(near: Tensor, *_: Tensor) -> list[Tensor]:
    return [empty_map(near, *near.shape), near.new_empty(near.shape[0], 4, *near.shape[2:], dtype=torch.float32)]


def _flops(near: Tensor, far: Tensor, weight: Tensor, bias: Tensor) -> int:
    return 2 * (near.numel() // near.shape[1]) * weight.numel()


operation = Operation("blend", "", reference, _outputs, flops=_flops)
