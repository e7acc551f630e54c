"""The shallow detail enhancement path."""

from torch import Tensor, nn

from steelblocks.nn.conv import ConvBnAct, with_skip
from steelblocks.tracing import fx_leaf


class SDEP(nn.Module):
    """x + SiLU(BatchNorm(3×3 depthwise convolution of x))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = ConvBnAct(channels, channels, 3, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(SDEP, self, x)) is not None:
            return node
        return with_skip(self.depthwise, x, x)
