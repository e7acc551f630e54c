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

    def is_fusable(self) -> bool:
        """True if a kernel may stand in for `conv`: it is bias-free, centred, and has no hook."""
        conv = self.conv
        if not is_plain(conv, nn.Conv1d) or conv.bias is not None or conv.padding_mode != "zeros":
            return False
        size = conv.kernel_size[0]
        return size % 2 == 1 and (conv.padding, conv.stride, conv.dilation) == ((size // 2,), (1,), (1,))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_fusable():
            return eca(x, self.conv.weight)
        logits = self.conv(x.mean((2, 3))[:, None])
        return x * logits[:, 0, :, None, None].sigmoid().to(x.dtype)
