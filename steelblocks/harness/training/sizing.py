"""The defaults that follow the training images: whether they are fitted or cut, at what scale, and in what batches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steelblocks.harness.data import Sample
from steelblocks.harness.scaling import padded
from steelblocks.harness.training.recipe import Recipe
from steelblocks.harness.training.windows import epoch_slots, typical_size

SMALL_BOX = 16  # pixels across, which is two points of the finest map; three boxes in four should reach it
TINY_BOX = 4
MAX_ASPECT = 2.25  # the papers fit GC10-DET's 2048×1000 into a square
WINDOW_SIDES = 256, 640
FOR_FRAMES = {"optimizer": "muon", "averaging": 0.1, "mosaic": 0.0, "scale": 0.25, "flip_vertical": 0.5}
STEPS_PER_EPOCH = 16
MIN_BATCH = 4


def _box_sides(samples: Sequence[Sample]) -> np.ndarray:
    """N×2: the short and the long one."""
    boxes = np.concatenate([sample.boxes for sample in samples])
    return np.sort(boxes[:, 2:] - boxes[:, :2], 1)


def _box_scales(samples: Sequence[Sample], recipe: Recipe) -> np.ndarray:
    scales = [recipe.image_scale or recipe.image_size / max(sample.width, sample.height) for sample in samples]
    return np.repeat(scales, [len(sample.labels) for sample in samples])


def _frame_scale(samples: Sequence[Sample], recipe: Recipe, least: float) -> float:
    """0 if the images can be fitted into the recipe's square: they fill enough of it, and their boxes stay large."""
    across, (short, long) = _box_sides(samples)[:, 0], sorted(typical_size(samples))
    small, fitted = np.quantile([across, across * _box_scales(samples, recipe)], 0.25, axis=1).tolist()
    wanted = min(small, SMALL_BOX)
    if fitted >= 0.75 * wanted and long <= MAX_ASPECT * short:
        return 0.0
    return float(f"{max(wanted / small, recipe.image_size / long, least):.3g}")


def _window_side(samples: Sequence[Sample], scale: float) -> int:
    """With room to spare round nine boxes in ten."""
    side = 1.25 * scale * np.quantile(_box_sides(samples)[:, 1], 0.9)
    return padded(int(np.clip(side, *WINDOW_SIDES)))


def suit_to(
    samples: Sequence[Sample], recipe: Recipe, chosen: Mapping[str, Any], processes: int = 1, least_scale: float = 0
) -> Recipe:
    """The recipe for these training images. What the user has `chosen` stays.

    Args:
        least_scale: For frames.
    """
    if not chosen.keys() & {"image_size", "image_scale"}:
        recipe = replace(recipe, image_scale=_frame_scale(samples, recipe, least_scale))
    if recipe.image_scale:
        recipe = replace(recipe, image_size=chosen.get("image_size") or _window_side(samples, recipe.image_scale))
    step = 2 ** int(math.log2(max(MIN_BATCH, processes, len(epoch_slots(samples, recipe)) / STEPS_PER_EPOCH)))
    suited: dict[str, Any] = dict(FOR_FRAMES) if recipe.image_scale else {}
    suited |= {"step_images": min(step, Recipe.step_images), "batch_size": min(max(step, processes), Recipe.batch_size)}
    return replace(recipe, **{key: value for key, value in suited.items() if key not in chosen})


def count_tiny_boxes(samples: Sequence[Sample], recipe: Recipe) -> int:
    """Those that resizing takes below `TINY_BOX` pixels across, and to half of what they were or less."""
    scales = _box_scales(samples, recipe)
    return int(np.count_nonzero((_box_sides(samples)[:, 0] * scales < TINY_BOX) & (scales <= 0.5)))
