"""Distillation: learning from other detectors' outputs as well as from the labels."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data.images import to_input
from steelblocks.harness.training.recipe import Recipe
from steelblocks.inference.deploy import deploy
from steelblocks.models.head import STRIDES


def _mirrored(outputs: Tensor, height: int, width: int, axis: int) -> Tensor:
    """A detector's outputs for pictures that were flipped along x (axis 0) or y (1), as those for the originals."""
    shapes = [(height // stride, width // stride) for stride in STRIDES]
    levels = outputs.split([rows * columns for rows, columns in shapes], 2)
    outputs = torch.cat(
        [level.unflatten(2, shape).flip(3 - axis).flatten(2) for level, shape in zip(levels, shapes, strict=True)], 2
    )
    outputs[:, axis] = (width, height)[axis] - outputs[:, axis]
    return outputs


class Teachers:
    """Each batch goes to one of them, flipped at random. Over many steps that teaches their mean, for one's time."""

    def __init__(
        self, teachers: Mapping[str, Checkpoint], student: Checkpoint, recipe: Recipe, device: torch.device
    ) -> None:
        self.recipe, self.device, self.members = recipe, device, []
        for file, teacher in teachers.items():
            if missing := {*student.classes} - {*teacher.classes}:
                raise ValueError(f"the teacher {file} does not know the class {min(missing)!r:.80}")
            if teacher.in_channels < student.in_channels:
                raise ValueError(f"the teacher {file} takes grey pictures, so the model must too: --in-channels 1")
            rows = [*range(4), *(4 + teacher.classes.index(name) for name in student.classes)]
            model = deploy(teacher.model.to(device), precision=recipe.precision)
            self.members.append((model, teacher.in_channels, rows))

    @torch.no_grad()
    def __call__(self, number: int, pixels: Tensor) -> Tensor:
        """N×(4+classes)×points, for the pixels of a run's `number`-th batch."""
        model, channels, rows = self.members[number % len(self.members)]
        flips = np.random.default_rng([self.recipe.seed, number]).random(2)
        axes = np.flatnonzero(flips < (self.recipe.flip, self.recipe.flip_vertical)).tolist()
        pixels = torch.from_numpy(np.flip(pixels.numpy(), tuple(2 - axis for axis in axes)).copy())
        outputs = model(to_input(pixels, channels, self.device))[:, rows]
        for axis in axes:
            outputs = _mirrored(outputs, pixels.shape[1], pixels.shape[2], axis)
        return outputs
