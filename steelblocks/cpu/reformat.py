from collections.abc import Sequence

import torch
from torch import Tensor

from steelblocks.cpu.tensors import pixel_map, planes
from steelblocks.layout import is_channels_last


def refusal(x: Tensor) -> str | None:
    if x.dtype == torch.float16:
        return "the kernel takes fp32 and bf16"
    return None if x.shape[1] > 1 and x.shape[2] * x.shape[3] > 1 else "both formats are the same for this shape"


def forward(x: Tensor) -> list[Tensor]:
    return [planes(x) if is_channels_last(x) else pixel_map(x)]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor) -> list[Tensor]:
    """In the format of `x`, which whatever made `x` will read fastest."""
    if is_channels_last(x):
        return [pixel_map(grad)]
    return [grad if grad.is_contiguous() else planes(grad)]
