"""The shallow detail enhancement path."""

from torch import Tensor, nn

from steelblocks.nn.conv import ConvBnAct, with_skip


class SDEP(nn.Module):
    """x + SiLU(BatchNorm(3×3 depthwise convolution of x))."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = ConvBnAct(channels, channels, 3, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        return with_skip(self.depthwise, x, x)
