import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from steelblocks.harness.images import fit, read_image, stack, to_input, white_level
from tests.harness.sets import picture, put

CPU = torch.device("cpu")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("colour", [False, True])
def test_deep_images_keep_every_level(tmp_path, suffix, bits, colour):
    side = 2 ** (bits // 2)
    levels = np.arange(2**bits, dtype=np.uint16).reshape(side, side)
    cv2.imwrite(str(tmp_path / f"a{suffix}"), np.dstack([levels // 2, levels.T, levels]) if colour else levels)
    image = read_image(tmp_path / f"a{suffix}")
    assert white_level(image) == 2**bits - 1
    red = to_input(stack([fit(image, side, 3, white_level(image))]), 3, CPU)[0, 0]
    assert len(red.unique()) == 2**bits
    torch.testing.assert_close(red, torch.tensor(levels / (2**bits - 1)).float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "P"])
def test_a_grey_picture_is_the_same_however_it_is_saved(tmp_path, suffix, mode):
    pixels = picture(0)[0]
    Image.fromarray(pixels).convert(mode).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"a{suffix}"), pixels)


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


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".bmp"])
def test_a_truncated_image_is_refused(tmp_path, suffix):
    path = put(tmp_path / f"a{suffix}", picture(0)[0])
    put(path, path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="damaged"):
        read_image(path)


def test_float_pixels_and_stacks_of_pages_are_refused(tmp_path):
    with pytest.raises(ValueError, match="float32"):
        read_image(put(tmp_path / "float.tif", np.ones((4, 4), np.float32)))
    page = Image.fromarray(picture(0)[0])
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[page])
    with pytest.raises(ValueError, match="several pages"):
        read_image(tmp_path / "pages.tif")


@pytest.mark.parametrize(("side", "cause"), [(32768, "truncated"), (32769, "over the limit")])
def test_the_size_limit_is_applied_to_the_header(tmp_path, side, cause):
    content = bytearray(put(tmp_path / "a.png", picture(0)[0]).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ValueError, match=cause):
        read_image(put(tmp_path / "a.png", bytes(content)))
