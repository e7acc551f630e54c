import numpy as np
import pytest
import torch

from steelblocks.harness.detect import Detections, join_bands, refine, suppress


@pytest.mark.parametrize("every_class", [False, True])
@pytest.mark.parametrize(("points", "spread"), [(1, 1), (50, 10), (900, 3), (900, 200)])
def test_suppression_equals_torchvision(points, spread, every_class):
    ops = pytest.importorskip("torchvision.ops")
    output = torch.cat([torch.rand(2, points) * spread, 10 + 10 * torch.rand(2, points), torch.rand(3, points)])
    scores = output[4:] if every_class else output[4:] * (output[4:] == output[4:].amax(0))
    labels, at = (scores > 0.1).nonzero().T
    boxes = ops.box_convert(output[:4, at].T, "cxcywh", "xyxy")
    kept = ops.batched_nms(boxes.double(), scores[labels, at].double(), labels, 0.7)
    result = suppress(output.numpy(), 0.1, 0.7, every_class)
    assert result.labels.tolist() == labels[kept].tolist()
    np.testing.assert_allclose(result.boxes, boxes[kept], atol=1e-4)


@pytest.mark.parametrize("every_class", [False, True])
def test_as_many_boxes_as_an_image_may_hold_are_all_kept(every_class):
    output = np.zeros((14, 10_000), np.float32)
    output[0], output[1:4], output[4 + np.arange(10_000) % 10, np.arange(10_000)] = 10 * np.arange(10_000), 8, 0.02
    assert len(suppress(output, 0.001, 0.7, every_class).boxes) == 10_000


def detections(*rows):
    rows = np.array(rows, float).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 5], rows[:, 4].astype(int))


def test_a_box_moves_to_the_mean_of_those_that_agree():
    # Centre, size and two scores. The others are too far, too faint, and of another class.
    points = [[50, 50, 40, 40, 0.6, 0], [54, 50, 40, 40, 0.2, 0], [70, 50, 40, 40, 0.2, 0], [46, 50, 40, 40, 0.04, 0.2]]
    output = np.array(points, np.float32).T
    refine(found := suppress(output, 0.5, 0.7, False), output)
    np.testing.assert_allclose(found.boxes, [[31, 30, 71, 70]], atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ([(70, 95, 0, 0.9)], [(71, 96, 0, 0.8)], [(70, 95, 0, 0.9)]),
        ([(70, 95, 0, 0.8)], [(71, 96, 0, 0.9)], [(71, 96, 0, 0.9)]),
        ([(70, 100, 0, 0.9)], [(70, 130, 0, 0.5)], [(70, 130, 0, 0.9)]),
        ([(10, 100, 0, 0.5)], [(60, 150, 0, 0.9)], [(10, 150, 0, 0.9)]),
        ([(95, 100, 0, 0.9)], [(95, 130, 0, 0.5)], [(95, 130, 0, 0.5)]),
        ([(80.5, 81, 0, 0.9)], [], [(80.5, 81, 0, 0.9)]),
        ([(70, 95, 0, 0.8)], [(70, 95, 1, 0.9)], [(70, 95, 1, 0.9), (70, 95, 0, 0.8)]),
    ],
    ids=["earlier wins", "later wins", "cut short", "longer than the overlap", "a tip", "on the seam", "two classes"],
)
def test_two_bands_give_a_defect_once_and_whole(earlier, later, expected, axis):
    def along(rows):
        return detections(*([*np.roll([a, 5], axis), *np.roll([b, 9], axis), label, s] for a, b, label, s in rows))

    joined = join_bands([along(earlier), along(later)], [(0, 100), (60, 160)], axis)
    np.testing.assert_equal(vars(joined), vars(along(expected)))
