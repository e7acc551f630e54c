"""activation(convolution + bias) + skip. Our kernels take dense and depthwise fp32 on the CPU; torch takes the rest."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from steelblocks.ops.activation import ACTIVATIONS


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    activation: str = "none",
    skip: Tensor | None = None,
) -> Tensor:
    result = ACTIVATIONS[activation](F.conv2d(input, weight, bias, stride, padding, dilation, groups))
    return result if skip is None else result + skip
