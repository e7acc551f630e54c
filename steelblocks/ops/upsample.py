"""A map with each pixel repeated twice, both ways. The CPU's kernel reads a slice of a wider gradient in place."""

import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map, is_channels_last
from steelblocks.ops.operation import Operation


def reference(x: Tensor) -> list[Tensor]:
    return [F.interpolate(x, scale_factor=2)]


def _outputs(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    return [empty_map(x, n, channels, 2 * height, 2 * width)]


def _refusal(x: Tensor) -> str | None:
    return None if x.dim() == 4 and is_channels_last(x) else "the input is not a batch of channels-last maps"


operation = Operation("upsample", "", reference, _outputs, _refusal)
