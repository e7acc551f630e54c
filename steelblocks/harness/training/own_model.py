"""What a module of the user's own must give, if it is to be trained as a detector."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.harness.checkpoint import channels_of
from steelblocks.harness.scaling import Size
from steelblocks.inference.deploy import Deployed
from steelblocks.models.head import BINS, STRIDES


def _shapes(output: Any) -> Any:
    if isinstance(output, list | tuple):
        return [*map(_shapes, output)]
    return tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"


@torch.no_grad()
def check_model(model: nn.Module, classes: Sequence[str], size: Size, device: torch.device) -> None:
    """Raises ValueError unless it can learn, and a copy gives a detector's outputs for two images, in both modes."""
    if isinstance(model, Deployed) or not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no parameter to train; it is frozen, or is a deployed copy")
    if channels_of(model) not in (1, 3):
        raise ValueError(f"images have 1 or 3 channels, and the model's in_channels is {channels_of(model)}")
    (width, height), trial = size, copy.deepcopy(model).to(device)
    maps = [(2, 4 * BINS + len(classes), height // stride, width // stride) for stride in STRIDES]
    decoded = (2, 4 + len(classes), sum(rows * columns for *_, rows, columns in maps))
    images = torch.zeros(2, height, width, channels_of(model), device=device).permute(0, 3, 1, 2)
    for mode, wanted in (("training", maps), ("evaluation", decoded)):
        trial.train(mode == "training")
        if (given := _shapes(trial(images))) != wanted:
            raise ValueError(
                f"for images {tuple(images.shape)} and the data's {len(classes)} classes, {classes!r:.200}, "
                f"a detector in {mode} mode gives {wanted}; this model gives {given}"
            )
