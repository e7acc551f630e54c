"""Training on frames: windows are cut from them, all at one scale, round the defects and from clean steel."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from steelblocks.harness.data import Sample
from steelblocks.harness.scaling import Size, padded
from steelblocks.harness.training.augment import Labelled, clip_boxes
from steelblocks.harness.training.recipe import Recipe

SHOWN_SHARE = 0.25  # of a frame's area, that an epoch's windows at random places add up to
CLEAN_PER_DEFECT = 1.5  # where defects are rarer than this, their windows are repeated
MAX_REPEATS = 8


class Slot(NamedTuple):
    """One picture of an epoch: its image's index, and whether it must show one of that image's boxes."""

    image: int
    aimed: bool = False


def typical_size(samples: Sequence[Sample]) -> Size:
    """That of the image of median area."""
    middle = sorted(samples, key=lambda sample: sample.width * sample.height)[len(samples) // 2]
    return middle.width, middle.height


def picture_size(samples: Sequence[Sample], recipe: Recipe) -> Size:
    """Of what the model is shown: the recipe's square, which for windows is trimmed to a typical frame."""
    if not recipe.image_scale:
        return recipe.image_size, recipe.image_size
    width, height = (padded(max(64, round(side * recipe.image_scale))) for side in typical_size(samples))
    return min(width, recipe.image_size), min(height, recipe.image_size)


def epoch_slots(samples: Sequence[Sample], recipe: Recipe) -> list[Slot]:
    """One for each fitted image. A frame has more for its area and for its boxes."""
    if not recipe.image_scale:
        return [Slot(index) for index in range(len(samples))]
    (width, height), scale = picture_size(samples, recipe), recipe.image_scale
    anywhere, aimed = [], []
    for index, sample in enumerate(samples):
        windows = max(1, sample.width * scale / width) * max(1, sample.height * scale / height)
        aimed += [Slot(index, True)] * min(len(sample.labels), round(windows))
        anywhere += [Slot(index)] * (int(windows * SHOWN_SHARE) or not len(sample.labels))
    repeats = round(len(anywhere) / CLEAN_PER_DEFECT / max(1, len(aimed)))
    return anywhere + aimed * min(max(1, repeats), MAX_REPEATS)


def cut_window(frame: Labelled, size: Size, zoom: float, aimed: bool, rng: np.random.Generator) -> Labelled:
    """A part of the frame, enlarged by `zoom`. It is smaller than `size` only where the whole frame would be.

    An aimed window holds the whole of one box, or as much of it as there is room for.
    """
    image, boxes = frame
    whole = np.array(image.shape[1::-1])
    sides = np.minimum(np.ceil(np.array(size) / zoom).astype(int), whole)
    low, high = -sides / 2, whole - sides / 2  # past the frame, or its ends would hardly ever be seen
    if aimed:
        box = boxes[rng.integers(len(boxes))]
        low, high = np.sort([box[2:4] - sides, box[:2]], 0)
    left, top = np.rint(rng.uniform(low, high)).astype(int).clip(0, whole - sides)
    zoomed = np.rint(sides * zoom).astype(int).clip(1, size)
    window = cv2.resize(image[top : top + sides[1], left : left + sides[0]], zoomed.tolist())
    moved = (boxes - (left, top, left, top, 0)) * (*(zoomed / sides), *(zoomed / sides), 1)
    return window, clip_boxes(moved.astype(np.float32), tuple(zoomed), least_share=0.1)
