"""Efficient channel attention."""

import math

from torch import Tensor, nn

from steelblocks.nn.norms import is_plain
from steelblocks.ops.eca import eca


class ECA(nn.Module):
    """x ⊙ σ(v), where v is a 1-D convolution along the channels of their spatial means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be positive, got {channels}")
        size = int((math.log2(channels) + 1) / 2) | 1
        self.conv = nn.Conv1d(1, 1, size, padding=size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if is_plain(self.conv, nn.Conv1d):
            return eca(x, self.conv.weight)
        logits = self.conv(x.mean((2, 3))[:, None])
        return x * logits[:, 0, :, None, None].sigmoid().to(x.dtype)
