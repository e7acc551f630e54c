import cv2
import numpy as np
import pytest
import torch

from steelblocks.harness.data.decoder import read_picture
from steelblocks.harness.data.images import fit, stack, to_input

CPU = torch.device("cpu")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("colour", [False, True])
def test_deep_images_keep_every_level(tmp_path, suffix, bits, colour):
    side = 2 ** (bits // 2)
    levels = np.arange(2**bits, dtype=np.uint16).reshape(side, side)
    cv2.imwrite(str(tmp_path / f"a{suffix}"), np.dstack([levels // 2, levels.T, levels]) if colour else levels)
    picture = read_picture(tmp_path / f"a{suffix}")
    assert picture.white_level() == 2**bits - 1
    red = to_input(stack([fit(picture.pixels, side, 3, 2**bits - 1)]), 3, CPU)[0, 0]
    assert len(red.unique()) == 2**bits
    torch.testing.assert_close(red, torch.tensor(levels / (2**bits - 1)).float(), atol=1e-5, rtol=0)


def test_a_batch_may_mix_depths_and_colours():
    grey, deep, red = np.full((2, 2), 51, np.uint8), np.full((2, 2), 13107, np.uint16), np.zeros((2, 2, 3), np.uint8)
    red[..., 0] = 255
    batch = to_input(stack([grey, deep, red]), 3, CPU)
    torch.testing.assert_close(batch[:, :, 0, 0], torch.tensor([[0.2] * 3, [0.2] * 3, [1, 0, 0]]))
    assert batch.is_contiguous(memory_format=torch.channels_last)


def test_shrinking_keeps_a_hairline_wherever_it_is():
    for column in range(8):
        image = np.zeros((512, 512), np.uint8)
        image[:, 100 + column] = 255
        assert fit(image, 64, 1, 255).max() > 25
