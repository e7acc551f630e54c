"""The anchor-free detection head, and the decoding of its maps into boxes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from steelblocks.nn.block import fill_with, start_at
from steelblocks.nn.conv import ConvBnAct, convolve
from steelblocks.ops.decode import BINS
from steelblocks.ops.decode import operation as decoding
from steelblocks.tracing import fx_leaf

STRIDES = (8, 16, 32)


def decode(boxes: Sequence[Tensor], classes: Sequence[Tensor]) -> Tensor:
    """N×(4+classes)×points from each level's logits: centre, width and height in pixels, then the scores."""
    return decoding(*boxes, *classes, strides=STRIDES)[0]


class Branch(nn.ModuleList):
    """Two hidden layers, and a 1×1 convolution whose bias starts at `bias`."""

    def __init__(self, first: nn.Module, second: nn.Module, hidden: int, out_channels: int, bias: float) -> None:
        last = nn.Conv2d(hidden, out_channels, 1)
        start_at(last, bias=bias)
        super().__init__([first, second, last])

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self[2], self[1](self[0](x)))


def _separable(in_channels: int, out_channels: int) -> nn.Module:
    depthwise = ConvBnAct(in_channels, in_channels, 3, groups=in_channels)
    return nn.Sequential(depthwise, ConvBnAct(in_channels, out_channels))


class Bins(nn.Module):
    """Ultralytics' state dicts hold the bins' values, so ours do. `decode` counts them out itself."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, BINS, 1, 1), requires_grad=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_with(self.weight, torch.arange(float(BINS), device=self.weight.device).view(1, BINS, 1, 1))


class Detect(nn.Module):
    """A box branch (`cv2`) and a class branch (`cv3`) on each of three levels."""

    def __init__(self, widths: Sequence[int], num_classes: int) -> None:
        super().__init__()
        box, scores = max(4 * BINS, widths[0] // 4), max(widths[0], min(num_classes, 100))
        # Scores start at five objects in a 640×640 image, on each level.
        priors = [math.log(5 / (num_classes * (640 / stride) ** 2)) for stride in STRIDES]
        self.cv2 = nn.ModuleList(
            Branch(ConvBnAct(width, box, 3), ConvBnAct(box, box, 3), box, 4 * BINS, 1.0) for width in widths
        )
        self.cv3 = nn.ModuleList(
            Branch(_separable(width, scores), _separable(scores, scores), scores, num_classes, prior)
            for width, prior in zip(widths, priors, strict=True)
        )
        self.dfl = nn.ModuleDict({"conv": Bins()})

    def forward(self, *levels: Tensor) -> list[Tensor] | Tensor:
        if (node := fx_leaf(Detect, self, *levels)) is not None:
            return node
        boxes = [branch(x) for branch, x in zip(self.cv2, levels, strict=True)]
        classes = [branch(x) for branch, x in zip(self.cv3, levels, strict=True)]
        if self.training:
            return [torch.cat(pair, 1) for pair in zip(boxes, classes, strict=True)]
        return decode(boxes, classes)
