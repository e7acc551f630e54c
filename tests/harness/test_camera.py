import numpy as np
import pytest

from steelblocks.harness.training.augment import augment
from steelblocks.harness.training.camera import degrade, draw_clean_steel
from steelblocks.harness.training.recipe import Recipe


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (33, 2), (48, 64), (48, 64, 3)])
@pytest.mark.parametrize("make", [degrade, draw_clean_steel])
def test_16_bits_give_the_picture_that_8_do(make, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for seed in range(30):
        coarse, fine = (make(x, np.random.default_rng(seed)) for x in (image, image.astype(np.uint16) * 257))
        assert (coarse.dtype, fine.dtype) == (np.uint8, np.uint16)
        assert coarse.shape == (shape if make is degrade else shape[:2])
        np.testing.assert_allclose(coarse, fine / 257, atol=0.51)


def test_a_degraded_mark_stays_where_it_is():
    image = np.zeros((64, 80), np.uint8)
    image[20:40, 30:60] = 255
    pictures = [degrade(image, np.random.default_rng(seed)) for seed in range(60)]
    assert np.array_equal(np.mean(pictures, 0) > 120, image > 0)
    assert sum(not np.array_equal(picture, image) for picture in pictures) > 45


def test_drawn_steel_takes_the_boxes_away_with_the_image():
    image, boxes = np.zeros((64, 64), np.uint8), np.array([[10, 10, 50, 50, 1]], np.float32)
    recipe = Recipe(backgrounds=0.3, scale=0, translate=0)
    pictures = [augment([(image, boxes)], (64, 64), recipe, np.random.default_rng(seed)) for seed in range(200)]
    assert all(len(kept) == (not picture.any()) for picture, kept in pictures)
    assert 40 < sum(not len(kept) for _, kept in pictures) < 80
