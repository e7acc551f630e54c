"""x ⊙ σ(the convolution, along the channels, of their spatial means): efficient channel attention.

The weight is 1×1×size, with an odd size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation


def _windows(values: Tensor, size: int) -> Tensor:
    """The neighbours of each channel's value: N×C×size. Products with them are safe from autocast and TF32."""
    channels = values.shape[1]
    padded = F.pad(values, (size // 2, size // 2))
    return torch.stack([padded[:, start : start + channels] for start in range(size)], 2)


def reference(input: Tensor, weight: Tensor) -> list[Tensor]:
    means = input.mean((2, 3), dtype=torch.promote_types(input.dtype, torch.float32))
    gates = (_windows(means, weight.shape[2]) * weight).sum(2).sigmoid()
    return [input * gates.to(input.dtype)[:, :, None, None]]


def _outputs(input: Tensor, weight: Tensor) -> list[Tensor]:
    return [empty_map(input, *input.shape)]


operation = Operation("eca", "", reference, _outputs)


def eca(input: Tensor, weight: Tensor) -> Tensor:
    if input.dim() != 4 or not input.is_floating_point():
        raise ValueError(f"expected a floating-point N×C×H×W input, got {input.dtype} of shape {tuple(input.shape)}")
    return operation(input, weight)[0]
