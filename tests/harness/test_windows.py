"""Training on frames, and the defaults that follow the size of a set."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from steelblocks.harness.data import Sample
from steelblocks.harness.data.images import FILL
from steelblocks.harness.training.batches import TrainingBatches
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.harness.training.recipe import Recipe
from steelblocks.harness.training.sizing import count_tiny_boxes, suit_to
from steelblocks.harness.training.windows import cut_window, epoch_slots, picture_size
from tests.harness.sets import put


def alike(count, size, box=None, boxes=1):
    """Samples without files, each with some boxes of one size."""
    edges = np.array([[0, 0, *box]] * boxes if box else [], np.float32).reshape(-1, 4)
    return [Sample(Path(), *size, edges, np.zeros(len(edges), np.int64), b"", 255)] * count


@pytest.mark.parametrize(
    ("samples", "side"),
    [
        (alike(1440, (200, 200), (10, 150)), 640),
        (alike(1440, (200, 200), (10, 150)), 224),
        (alike(1840, (2048, 1000), (50, 60)), 640),
    ],
    ids=["NEU-DET", "NEU-DET-short", "GC10-DET"],
)
def test_the_papers_sets_keep_the_papers_recipe(samples, side):
    assert suit_to(samples, Recipe(image_size=side), {}) == Recipe(image_size=side)


@pytest.mark.parametrize(
    ("size", "box", "scale", "window"),
    [
        ((500, 1260), (300, 32), 0.5, (256, 256)),
        ((2048, 256), (12, 40), 1, (256, 256)),
        ((2048, 1000), (2000, 64), 0.25, (512, 256)),
        ((1600, 256), (400, 200), 0.14, (224, 64)),
        ((1024, 1024), (4, 4), 1, (256, 256)),
        ((200, 5000), (16, 4000), 1, (224, 640)),
    ],
)
def test_frames_get_a_scale_and_a_window_that_suit_their_boxes(size, box, scale, window):
    samples = alike(10, size, box)
    recipe = suit_to(samples, Recipe(image_size=224), {})
    assert (recipe.image_scale, picture_size(samples, recipe)) == (scale, window)
    assert count_tiny_boxes(samples, recipe) == 0


def test_what_the_user_chose_stays():
    samples = alike(10, (2048, 256), (12, 40))
    for chosen in ({"image_size": 224}, {"image_scale": 0}):
        recipe = suit_to(samples, Recipe(**chosen), chosen)
        assert (recipe.image_scale, recipe.mosaic, count_tiny_boxes(samples, recipe)) == (0, 0.5, 10)
    chosen = {"image_scale": 2, "image_size": 96, "batch_size": 32, "step_images": 64, "scale": 0.5, "averaging": 0}
    recipe = suit_to(samples, Recipe(**chosen), chosen)
    assert replace(recipe, **chosen) == recipe
    assert suit_to(samples, Recipe(), {}, least_scale=1.12).image_scale == 1.12


@pytest.mark.parametrize(
    ("count", "processes", "batch", "step"),
    [(2, 1, 4, 4), (60, 1, 4, 4), (60, 6, 6, 4), (300, 1, 16, 16), (1023, 1, 32, 32), (1024, 1, 32, 64)],
)
def test_batch_and_step_follow_the_size_of_the_set(count, processes, batch, step):
    recipe = suit_to(alike(count, (200, 200), (40, 40)), Recipe(), {}, processes)
    assert (recipe.batch_size, recipe.step_images) == (batch, step)


def test_an_epoch_has_clean_steel_and_repeats_rare_defects():
    def count(samples):
        slots = epoch_slots(samples, Recipe(image_size=256, image_scale=1))
        assert {slot.image for slot in slots} == set(range(len(samples)))
        return sum(slot.aimed for slot in slots), sum(not slot.aimed for slot in slots)

    assert count(alike(10, (256, 640), (9, 9)) + alike(60, (256, 640))) == (40, 60)
    assert count(alike(1, (256, 640), (9, 9)) + alike(600, (256, 640))) == (8, 600)
    assert count(alike(1, (4096, 1024), (9, 9), boxes=20)) == (20, 16)
    assert count(alike(5, (256, 128), (9, 9), boxes=20)) == (5, 0)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_windows_fill_the_picture_and_their_boxes_follow_the_marks(tmp_path, dtype):
    """On a frame that is wider than OpenCV can warp."""
    frame = np.zeros((400, 40_000), dtype)
    frame[100:140, 35_000:35_060] = white = 255 if dtype == np.uint8 else 4095
    boxes = np.array([[35_000, 100, 35_060, 140]], np.float32)
    sample = Sample(put(tmp_path / "a.png", frame), 40_000, 400, boxes, np.zeros(1, np.int64), b"", white)
    recipe = Recipe(image_size=128, image_scale=0.5, scale=0.25, translate=0, brightness=0, mosaic=0, transpose=0.5)
    batches = TrainingBatches(FittedImages([sample], 128, 1, white, 0.5), replace(recipe, flip_vertical=0.5))
    aimed = [index for index, slot in enumerate(batches.slots) if slot.aimed]
    for epoch in range(30):
        image, [(*edges, _)] = batches.picture(epoch, aimed[0])
        image = image / np.iinfo(dtype).max
        rows, columns = np.nonzero(image > 0.5)
        assert edges == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.6)
        assert 0.74**2 * 600 <= (edges[2] - edges[0]) * (edges[3] - edges[1]) <= 1.26**2 * 600
        assert np.isclose(image, FILL / 255).sum() < 64  # the mark's blurred edge may be this grey


def test_rectangles_keep_their_shape_through_every_augmentation(tmp_path):
    boxes = np.array([[10, 10, 50, 40]], np.float32)
    samples = [
        Sample(put(tmp_path / f"{w}.png", np.zeros(shape, np.uint8)), w, h, boxes, np.zeros(1, np.int64), b"", 255)
        for shape in ((60, 900), (60, 800), (70, 50, 3))
        for h, w in [shape[:2]]
    ]
    recipe = Recipe(image_size=160, image_scale=1, transpose=0.5, mixup=0.5, flip_vertical=0.5)
    batches = TrainingBatches(FittedImages(samples, 160, 3, 255, 1), recipe)
    for number in range(8):
        pixels, boxes, _ = batches[number]
        assert pixels.shape[1:3] == (64, 160)
        assert (boxes[:, :4].numpy() <= (160, 64, 160, 64)).all()


def test_no_part_of_a_frame_is_seldom_seen():
    frame, rng = np.arange(1000, dtype=np.uint16)[None].repeat(8, 0), np.random.default_rng(0)
    windows = [cut_window((frame, np.empty((0, 5))), (100, 8), 1, False, rng)[0][0] for _ in range(2000)]
    assert np.bincount(np.concatenate(windows)).min() > 0.035 * 2000
