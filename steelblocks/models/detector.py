"""A detector: a table of layers, run in order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.models.head import STRIDES
from steelblocks.models.table import Layer
from steelblocks.ops.reformat import in_format_of, to_channels_last
from steelblocks.tracing import is_exporting


def _check(images: Tensor, in_channels: int) -> None:
    if images.dim() != 4 or images.shape[1] != in_channels:
        raise ValueError(f"expected images of shape N×{in_channels}×H×W, got {tuple(images.shape)}")
    if not images.is_floating_point():
        raise TypeError(f"expected floating-point images in [0, 1], got {images.dtype}")
    height, width = images.shape[2:]
    if height % STRIDES[-1] != 0 or width % STRIDES[-1] != 0 or height == 0 or width == 0:
        raise ValueError(f"an image's sides must be positive multiples of {STRIDES[-1]}, got {height}×{width}")


@torch.fx.wrap
def checked_images(images: Tensor, in_channels: int) -> Tensor:
    """Channels-last."""
    if not is_exporting():  # where the checks would fix the sizes of a dynamic graph
        _check(images, in_channels)
    return to_channels_last(images)


@torch.fx.wrap
def formatted_output(output: Tensor | list[Tensor], images: Tensor) -> Tensor | list[Tensor]:
    return output if isinstance(output, Tensor) else [in_format_of(level, images) for level in output]


class Detector(nn.Module):
    """Takes N×C×H×W images in [0, 1], with sides divisible by 32. `create_model` builds one.

    In training mode it gives the three raw maps, N×(64+classes)×H/s×W/s for each stride s. In evaluation mode it gives
    one N×(4+classes)×points tensor, in fp32 at least: centre x, centre y, width and height in pixels, then the scores.

    Attributes:
        config: JSON-able arguments with which `create_model` builds the same architecture.
    """

    strides = STRIDES

    def __init__(self, layers: Sequence[Layer], config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.num_classes: int = config["num_classes"]
        self.in_channels: int = config["in_channels"]
        self.model = nn.ModuleList(layer.module for layer in layers)
        self.sources = [layer.sources for layer in layers]
        self.reread = sorted({source for sources in self.sources for source in sources})

    def forward(self, images: Tensor) -> Any:
        x = checked_images(images, self.in_channels)
        kept: dict[int, Tensor] = {}
        for index, (layer, sources) in enumerate(zip(self.model, self.sources, strict=True)):
            x = layer(*(kept[source] for source in sources)) if sources else layer(x)
            if index in self.reread:
                kept[index] = x
        return formatted_output(x, images)
