"""Efficient channel attention."""

import math

from torch import Tensor, nn

from steelblocks.nn.children import is_stock
from steelblocks.ops.eca import eca
from steelblocks.tracing import fx_leaf


class ECA(nn.Module):
    """x ⊙ σ(v), where v is a 1-D convolution along the channels of their spatial means."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        if channels < 1:
            raise ValueError(f"channels must be positive, got {channels}")
        size = int((math.log2(channels) + 1) / 2) | 1
        self.conv = nn.Conv1d(1, 1, size, padding=size // 2, bias=False)

    def read_weight(self) -> Tensor | None:
        """That of `conv`, if an operation can stand in for it: it is centred, and has no bias and no hook."""
        conv = self.conv
        if not is_stock(conv, nn.Conv1d) or conv.bias is not None or conv.padding_mode != "zeros":
            return None
        size = conv.kernel_size[0]
        is_centred = size % 2 == 1 and (conv.padding, conv.stride, conv.dilation) == ((size // 2,), (1,), (1,))
        return conv.weight if is_centred else None

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(ECA, self, x)) is not None:
            return node
        if (weight := self.read_weight()) is not None:
            return eca(x, weight)
        logits = self.conv(x.mean((2, 3))[:, None])
        return x * logits[:, 0, :, None, None].sigmoid().to(x.dtype)
