from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data.images import to_input
from steelblocks.harness.training.distill import Teachers
from steelblocks.harness.training.loss import detection_loss
from steelblocks.harness.training.recipe import Recipe
from steelblocks.models.head import BINS, STRIDES

CPU = torch.device("cpu")


def points(height, width):
    """3×points: x, y and the stride."""
    grids = [(torch.cartesian_prod(torch.arange(height // s), torch.arange(width // s)), s) for s in STRIDES]
    return torch.cat([F.pad((grid.flip(1) + 0.5) * s, (0, 1), value=s) for grid, s in grids]).T


class Symmetric(nn.Module):
    """Each point's box is centred on it, and its size and scores follow the brightness there."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, images):
        light = torch.cat([F.avg_pool2d(images[:, :1], s).flatten(2) for s in STRIDES], 2) * self.gain
        centres = points(*images.shape[2:])[:2].expand(len(images), -1, -1)
        return torch.cat([centres, 30 * light, 50 * light, light, 1 - light], 1)


def teacher(gain=1.0, classes=("pit", "scratch")):
    return Checkpoint(Symmetric(gain), list(classes), 64, module="Symmetric")


def test_teachers_take_turns_and_their_flips_are_undone():
    members, student = {"a": teacher(1.0), "b": teacher(0.5)}, teacher(classes=["scratch"])
    teachers = Teachers(members, student, Recipe(flip_vertical=0.5), CPU)
    pixels = torch.randint(256, (2, 64, 96, 1), dtype=torch.uint8)
    for number in range(16):
        expected = members["ab"[number % 2]].model(to_input(pixels, 3, CPU))[:, [0, 1, 2, 3, 5]]
        torch.testing.assert_close(teachers(number, pixels), expected)


def test_a_teacher_must_know_the_classes_and_see_the_colours():
    with pytest.raises(ValueError, match="the teacher a does not know the class 'dent'"):
        Teachers({"a": teacher()}, teacher(classes=["pit", "dent"]), Recipe(), CPU)
    grey = replace(teacher(), model=nn.Conv2d(1, 1, 1))
    with pytest.raises(ValueError, match="takes grey pictures"):
        Teachers({"a": grey}, teacher(), Recipe(), CPU)


def test_a_teacher_pulls_on_nothing_that_agrees_with_it():
    """The maps give whole distances, in strides, so their bins can hold the teacher's boxes exactly."""
    x, y, stride = points(64, 96)
    distances, scores = torch.randint(1, 9, (2, 4, len(x))), torch.rand(2, 3, len(x)) * 0.9 + 0.05
    left, top, right, bottom = (distances * stride).unbind(1)
    boxes = torch.stack([x + (right - left) / 2, y + (bottom - top) / 2, left + right, top + bottom], 1)
    logits = torch.cat([30.0 * F.one_hot(distances, BINS).transpose(2, 3).flatten(1, 2), scores.logit()], 1)

    def pull(taught):
        """The gradient that the teacher adds to half of the labels'."""
        leaf, truth = logits.clone().requires_grad_(), torch.tensor([[8.0, 8, 40, 50, 1, 0]])
        levels = leaf.split([64 * 96 // s**2 for s in STRIDES], 2)
        maps = [level.unflatten(2, (64 // s, 96 // s)) for level, s in zip(levels, STRIDES, strict=True)]
        difference = detection_loss(maps, truth, taught=taught) - detection_loss(maps, truth) / 2
        return torch.autograd.grad(difference.sum(), leaf)[0].abs().split([4 * BINS, 3], 1)

    assert max(part.max() for part in pull(torch.cat([boxes, scores], 1))) < 1e-6
    assert min(part.max() for part in pull(torch.cat([boxes + 5, scores / 2], 1))) > 1e-4
