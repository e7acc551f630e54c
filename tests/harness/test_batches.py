import colorsys
import multiprocessing
import shutil

import cv2
import numpy as np
import pytest
import torch

from steelblocks.harness.data import read_dataset
from steelblocks.harness.training import batches, fitted
from steelblocks.harness.training.augment import augment, jitter_colour
from steelblocks.harness.training.batches import TrainingBatches
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.harness.training.recipe import Recipe
from tests.harness.sets import write_set


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return read_dataset(write_set(tmp_path_factory.mktemp("set"), train=7)).splits["train"]


@pytest.mark.parametrize("tiles", [1, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_boxes_follow_their_marks(tiles, dtype):
    white = np.iinfo(dtype).max
    image, boxes = np.zeros((80, 128), dtype), np.array([[30, 20, 70, 50, 1]], np.float32)
    image[20:50, 30:70] = white
    errors = []
    recipe = Recipe(image_size=128, brightness=0, flip_vertical=0.5, transpose=0.5)
    for seed in range(40):
        result, moved = augment([(image, boxes)] * tiles, (128, 128), recipe, np.random.default_rng(seed))
        for x1, y1, x2, y2, _ in moved:
            left, top = max(0, int(x1) - 3), max(0, int(y1) - 3)
            rows, columns = np.nonzero(result[top : int(y2) + 3, left : int(x2) + 3] > white / 2)
            errors.append(
                np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                + (left, top) * 2
                - (x1, y1, x2, y2)
            )
    assert len(errors) >= 40
    assert np.abs(errors).max() < 0.6
    assert boxes.tolist() == [[30, 20, 70, 50, 1]]


@pytest.mark.parametrize("shrink", [1, 640 / 2048])
def test_thin_boxes_survive(shrink):
    boxes = np.array([[-2, -300, 2, 300, 0], [-25, -1, 25, 1, 1]], np.float32)
    boxes[:, :4] = boxes[:, :4] * shrink + 320
    for seed in range(20):
        _, kept = augment([(np.zeros((640, 640), np.uint8), boxes)], (640, 640), Recipe(), np.random.default_rng(seed))
        assert kept[:, 4].tolist() == [0, 1]


def test_colour_jitter_equals_colorsys():
    image, recipe = np.random.default_rng(0).integers(0, 256, (1, 50, 3), np.uint8), Recipe(hue=0.4)
    for seed in range(4):
        turn, saturation, value = np.random.default_rng(seed).uniform(-1, 1, 3) * (0.4, 0.7, 0.4)
        hsv = [colorsys.rgb_to_hsv(*pixel / 255) for pixel in image[0]]
        rgb = [
            colorsys.hsv_to_rgb((h + turn) % 1, min(s + s * saturation, 1), min(v + v * value, 1)) for h, s, v in hsv
        ]
        result = jitter_colour(image, recipe, np.random.default_rng(seed))
        np.testing.assert_allclose(result[0], np.array(rgb) * 255, atol=0.51)


def test_batches_do_not_depend_on_workers_the_cache_or_the_first_epoch(samples, monkeypatch):
    recipe = Recipe(epochs=3, image_size=64, batch_size=4, mosaic_off_epochs=1)
    whole = list(TrainingBatches(FittedImages(samples, 64, 3, 255), recipe).stream(0, 0, False))
    monkeypatch.setattr(fitted, "CACHE_BYTES", 0)
    rest = list(TrainingBatches(FittedImages(samples, 64, 3, 255), recipe).stream(1, 1, False))
    assert [batch.total for batch in whole] == [4, 3] * 3
    torch.testing.assert_close(rest, whole[2:], rtol=0, atol=0)
    assert not torch.equal(whole[0].pixels, whole[2].pixels)


def test_a_spawned_worker_reads_the_cache_and_gets_no_copy(tmp_path):
    images = FittedImages(read_dataset(write_set(tmp_path / "set")).splits["train"], 64, 3, 255)
    shutil.rmtree(tmp_path / "set")
    source = TrainingBatches(images, Recipe(epochs=1, image_size=64))
    expected, method = source[0], multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    try:
        torch.testing.assert_close(list(source.stream(0, 1, False)), [expected], rtol=0, atol=0)
    finally:
        multiprocessing.set_start_method(method, force=True)
    assert images.__getstate__()["kept"] == []


def test_opencv_has_its_threads_back_after_training(samples):
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    list(TrainingBatches(FittedImages(samples, 64, 3, 255), Recipe(epochs=1, image_size=64)).stream(0, 0, False))
    after = cv2.getNumThreads()
    cv2.setNumThreads(before)
    assert after == 3


def test_an_epoch_shows_each_image_once_and_no_process_goes_without(samples):
    images, recipe = FittedImages(samples, 64, 3, 255), Recipe(image_size=64, batch_size=3)
    alone = TrainingBatches(images, recipe)
    assert sorted(index for number in (3, 4, 5) for index in alone.indices(number)) == list(range(7))
    shares = [TrainingBatches(images, recipe, rank, 2) for rank in range(2)]
    assert torch.equal(torch.cat([share[0].pixels for share in shares]), alone[0].pixels[[0, 2, 1]])
    assert [len(share[2].pixels) for share in shares] == [1, 1]


def test_mosaic_stops_for_the_last_epochs(samples, monkeypatch):
    monkeypatch.setattr(batches, "augment", lambda tiles, *_: len(tiles))
    source = TrainingBatches(FittedImages(samples, 64, 3, 255), Recipe(epochs=50, image_size=64))
    tiles = np.array([[source.picture(epoch, index) for index in range(7)] for epoch in range(50)])
    assert (tiles[:40] == 4).mean() == pytest.approx(0.5, abs=0.07)
    assert (tiles[39] == 4).any()
    assert (tiles[40:] == 1).all()
