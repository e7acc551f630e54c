import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

import steelblocks
from steelblocks.harness import predictor as predicting
from steelblocks.harness import scaling
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.predict import predict
from steelblocks.harness.predictor import Predictor
from tests.harness.sets import put


class BrightSpots(torch.nn.Module):
    """Stands in for a detector: a box round each white shape, which scores 0.6 and 0.4 for two classes."""

    def forward(self, images):
        outputs = torch.zeros(len(images), 6, 100)
        for image, output in zip(images, outputs, strict=True):
            shapes = cv2.connectedComponentsWithStats((image[0] > 0.7).byte().numpy())[2][1:].tolist()
            for point, (x, y, width, height, _) in enumerate(shapes):
                output[:, point] = torch.tensor([x + width / 2, y + height / 2, width, height, 0.6, 0.4])
        return outputs


@pytest.fixture
def spots():
    return Checkpoint(BrightSpots(), ["a", "b"], 64, scale=0.5, fitted_sizes=((512, 248),))


@pytest.fixture(scope="module")
def shipped():
    return Predictor(device="cpu", white_level=4095)


def painted(shape, *boxes):
    image = np.zeros(shape, np.uint8)
    for x1, y1, x2, y2 in boxes:
        image[y1:y2, x1:x2] = 255
    return image


def scratched(width=200, seed=0):
    image = np.random.default_rng(seed).normal(80, 2, (200, width)).astype(np.uint8)
    image[20:185, width - 82 : width - 77] = 170
    return image


@pytest.mark.parametrize("shape", [(248, 512), (512, 248), (250, 1000)], ids=["wide", "tall", "at its scale"])
def test_boxes_come_back_in_the_pictures_own_pixels(spots, shape):
    found = Predictor(spots, device="cpu")(painted(shape, (80, 40, 240, 120)))
    np.testing.assert_allclose(found.boxes, [[80, 40, 240, 120]], atol=1e-3)


@pytest.mark.parametrize("shape", [(700, 4000), (4000, 700), (2000, 2000)])
def test_bands_give_each_defect_once_and_whole(spots, monkeypatch, shape):
    monkeypatch.setattr(scaling, "BAND_PIXELS", 160_000)
    height, width = shape
    boxes = [(x, y, x + 30, y + 90) for x in range(40, width - 30, 146) for y in range(40, height - 90, 146)]
    boxes += [(10, 20, 16, height - 10), (30, 10, width - 10, 16)]  # far longer than any band
    found = Predictor(replace(spots, fitted_sizes=()), device="cpu")(painted(shape, *boxes))
    assert len(found.boxes) == len(boxes)
    assert np.abs(found.boxes[:, None] - boxes).max(2).min(0).max() <= 2


def test_strips_are_not_read_ahead(spots, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "BAND_PIXELS", 160_000)
    path, held, read = put(tmp_path / "a.png", painted((4000, 200))), [], predicting.read_picture

    def read_alone(path):
        assert not any(pixels() is not None for pixels in held)
        held.append(weakref.ref((picture := read(path)).pixels))
        return picture

    monkeypatch.setattr(predicting, "read_picture", read_alone)
    assert len(Predictor(spots, device="cpu")([path] * 3)) == len(held) == 3


def test_each_class_has_its_threshold_and_conf_overrides_them(spots):
    def labels(thresholds, **options):
        predictor = Predictor(replace(spots, thresholds=thresholds), device="cpu", **options)
        return predictor(painted((64, 64), (8, 8, 40, 40))).labels.tolist()

    assert [labels(None), labels([0.5, 0.5]), labels([0.7, 0.3]), labels([0.7, 0.5])] == [[0], [0], [1], []]
    assert [labels([0.7, 0.3], conf=0.5), labels([0.1, 0.1], conf=0.7), labels([1, 1], conf=0)] == [[0], [], [0]]


def read_only(image):
    return np.frombuffer(image.tobytes(), image.dtype).reshape(image.shape)


ARRAYS = {
    "one channel": lambda x: x[..., None],
    "RGB": lambda x: np.dstack([x] * 3),
    "reversed": lambda x: np.dstack([x] * 3)[..., ::-1],
    "planar": lambda x: np.stack([x] * 3).transpose(1, 2, 0),
    "transposed": np.asfortranarray,
    "every other": lambda x: x.repeat(2, 1)[:, ::2],
    "upside down": lambda x: x[::-1].copy()[::-1],
    "read-only": read_only,
    "12 bits": lambda x: (x * (4095 / 255)).round().astype(np.uint16),
    "big-endian": lambda x: (np.dstack([x] * 3) * (4095 / 255)).round().astype(">u2"),
}


@pytest.mark.parametrize("width", [200, 600])
@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_any_array_gives_what_its_file_does(shipped, tmp_path, make, width):
    array = make(image := scratched(width))
    before, expected, found = array.copy(), shipped(str(put(tmp_path / "a.png", image))), shipped(array)
    assert [shipped.classes[label] for label in found.labels] == ["scratches"]
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.5)
    np.testing.assert_allclose(found.scores, expected.scores, atol=0.02)
    np.testing.assert_equal(array, before)


def test_the_order_of_colours_is_kept(spots):
    blue, predictor = np.zeros((64, 64, 3), np.uint8), Predictor(spots, device="cpu")
    blue[8:40, 8:40, 2] = 255
    assert [len(found.scores) for found in predictor([blue, blue[..., ::-1]])] == [0, 1]


def test_a_white_level_is_fixed_or_else_guessed_aloud(spots):
    dim = painted((64, 64), (8, 8, 40, 40)).astype(np.uint16) * 4
    assert not len(Predictor(spots, device="cpu", white_level=4095)(dim).scores)
    assert not len(Predictor(replace(spots, pixel_max=4095), device="cpu")(dim).scores)
    with pytest.warns(UserWarning, match="1023 is taken as white"):
        assert len(Predictor(spots, device="cpu")(dim).scores) == 1


def test_lists_and_threads_give_what_single_calls_do(shipped):
    images = [scratched(600 if seed == 2 else 200, seed) for seed in range(6)]
    expected = [shipped(image) for image in images]
    with ThreadPoolExecutor(3) as pool:
        for results in (shipped(images), pool.map(shipped, images)):
            for found, alone in zip(results, expected, strict=True):
                np.testing.assert_allclose(found.scores, alone.scores, atol=1e-4)
    assert shipped([]) == []


def test_a_few_pictures_need_no_plan_and_many_need_one(monkeypatch):
    deployed, deploy = [], predicting.deploy
    monkeypatch.setattr(
        predicting, "deploy", lambda *x, **options: deployed.append(deploy(*x, **options)) or deployed[0]
    )
    checkpoint, cpu = read_checkpoint("neu-det"), torch.device("cpu")
    (brief,) = predict(checkpoint, [scratched()], 0.25, cpu)
    assert not deployed
    *_, last = Predictor(checkpoint, conf=0.25, device=cpu)([scratched()] * 11)
    np.testing.assert_allclose(last.boxes, brief.detections.boxes, atol=0.01)
    assert len(deployed[0]._planner.plans) == 1


@pytest.mark.parametrize(
    ("picture", "error", "cause"),
    [
        (np.zeros((8, 8), np.float32), ValueError, "float32; expected uint8 or uint16"),
        (np.zeros((8, 8), np.int16), ValueError, "int16; expected"),
        (np.zeros((3, 8, 8), np.uint8), ValueError, r"shape is \(3, 8, 8\)"),
        (np.zeros((0, 8), np.uint8), ValueError, "shape is"),
        ("absent.png", ValueError, "absent.png: No such file"),
        (None, TypeError, "got a NoneType"),
        (torch.zeros(8, 8), TypeError, "got a Tensor"),
    ],
)
def test_what_is_not_a_picture_is_never_called_clean(shipped, picture, error, cause):
    for given in (picture, [scratched(), picture]):
        with pytest.raises(error, match=cause):
            shipped(given)


@pytest.mark.parametrize(
    "option", [{"conf": 25}, {"scale": 0}, {"scale": "auto"}, {"white_level": 12}, {"precision": "x"}, {"device": "x"}]
)
def test_an_option_that_cannot_be_is_refused(spots, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Predictor(spots, **{"device": "cpu", **option})


def test_a_model_with_other_outputs_is_refused(spots):
    with pytest.raises(ValueError, match=r"N×5×points, got \(1, 6, 100\)"):
        Predictor(replace(spots, classes=["a"]), device="cpu")(painted((64, 64)))


@pytest.mark.parametrize(
    "change",
    [{"scale": 0}, {"scale": "1"}, {"fitted_sizes": (200, 200)}, {"fitted_sizes": ((0, 5),)}, {"thresholds": [0.5]}]
    + [{"thresholds": [value] * 6} for value in (2, None, float("nan"))],
    ids=str,
)
def test_a_scale_or_threshold_that_cannot_be_is_not_stored(shipped, tmp_path, change):
    with pytest.raises(ValueError, match=next(iter(change)).rstrip("s")):
        write_checkpoint(tmp_path / "a", replace(shipped.checkpoint, **change))


def test_a_file_is_loaded_into_a_module_of_ones_own(spots, tmp_path):
    write_checkpoint(tmp_path / "a", replace(spots, thresholds=[0.7, 0.3], module="BrightSpots"))
    predictor = steelblocks.Predictor(tmp_path / "a", model=BrightSpots(), device="cpu")
    assert predictor(painted((64, 64), (8, 8, 40, 40))).labels.tolist() == [1]
