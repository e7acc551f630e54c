"""The shallow detail enhancement path."""

import torch
from torch import Tensor

from steelblocks.nn.block import Block, Device
from steelblocks.nn.conv import ConvBnAct, with_skip
from steelblocks.nn.norms import EPS
from steelblocks.tracing import fx_leaf


class SDEP(Block):
    """x + SiLU(BatchNorm(3×3 depthwise convolution of x))."""

    def __init__(
        self, channels: int, *, eps: float = EPS, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.depthwise = ConvBnAct(channels, channels, 3, groups=channels, eps=eps, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(SDEP, self, x)) is not None:
            return node
        return with_skip(self.depthwise, x, x)
