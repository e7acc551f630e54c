from itertools import pairwise

import pytest

from steelblocks.harness.scaling import BAND_PIXELS, bands, choose_scale, describe_fitting


@pytest.mark.parametrize(
    ("size", "expected"),
    [((200, 200), None), ((64, 64), None), ((640, 600), None), ((600, 200), 1.12), ((1000, 1000), 1.12)],
)
def test_only_pictures_like_the_training_ones_are_fitted(size, expected):
    assert choose_scale(size, 224, *describe_fitting([(200, 200)], 224)) == expected
    assert choose_scale(size, 224, 0.5, ()) == 0.5


def test_every_picture_of_a_mixed_set_is_fitted():
    sizes = [(640, 480)] * 5 + [(3000, 4000), (2048, 1000), *((500, height) for height in range(100, 3000, 7))]
    scale, fitted = describe_fitting(sizes, 640)
    assert len(fitted) < 30
    assert {choose_scale(size, 640, scale, fitted) for size in sizes} == {None}


@pytest.mark.parametrize(
    ("size", "expected"), [((500, 1270), None), ((2048, 256), None), ((4000, 3000), None), ((4096, 1024), 1)]
)
def test_without_a_scale_only_what_could_never_be_fitted_is_not(size, expected):
    assert choose_scale(size, 224, None, ()) == expected


@pytest.mark.parametrize("size", [(4096, 65536), (65536, 4096), (30000, 30000), (4096, 1300), (16, 1_000_000)])
@pytest.mark.parametrize(("scale", "image_size"), [(1.12, 224), (1.7, 1280)])
def test_bands_cover_a_picture_in_one_shape_and_within_the_limit(size, scale, image_size):
    columns, rows = bands(size, scale, image_size)
    for spans, side in zip((columns, rows), size, strict=True):
        assert (spans[0][0], spans[-1][1], len({end - start for start, end in spans})) == (0, side, 1)
        assert all((end - start + 1) * scale >= min(2 * image_size, 1024) for (_, end), (start, _) in pairwise(spans))
    assert BAND_PIXELS / 4 < columns[0][1] * rows[0][1] * scale**2 < 1.01 * BAND_PIXELS


def test_a_frame_is_not_cut_and_an_endless_one_is_refused():
    assert bands((4096, 1024), 1.12, 224) == ([(0, 4096)], [(0, 1024)])
    with pytest.raises(ValueError, match="over the limit"):
        bands((4096, 65536), 32, 224)
