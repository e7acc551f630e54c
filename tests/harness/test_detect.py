import numpy as np
import pytest
import torch

from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint
from steelblocks.harness.detect import Finder, suppress
from tests.harness.sets import picture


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


class BrightSpot(torch.nn.Module):
    """Stands in for a detector: one box around what is white."""

    in_channels = 3

    def forward(self, images):
        rows, columns = (images[0, 0] > 0.9).nonzero().T
        x1, y1, x2, y2 = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        return torch.tensor([(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, 0.9]).reshape(1, 5, 1)


@pytest.mark.parametrize("shape", [(31, 64), (64, 31)])
def test_boxes_come_back_in_the_images_own_pixels(shape):
    fitted = np.zeros(shape, np.uint8)
    fitted[5:15, 10:30] = 255
    (result,) = Finder(Checkpoint(BrightSpot(), ["spot"], 64), torch.device("cpu"))(
        [fitted], [(shape[1] * 8, shape[0] * 8)], 0.25, False
    )
    assert result.boxes.tolist() == [[80, 40, 240, 120]]


def test_a_few_images_need_no_plan_and_many_need_one():
    checkpoint, cpu = read_checkpoint("neu-det"), torch.device("cpu")
    images = [picture(seed)[0] for seed in range(3)]
    brief, long = Finder(checkpoint, cpu, count=3), Finder(checkpoint, cpu)
    assert brief.model is checkpoint.model
    for count in (3, 2):
        arguments = images[:count], [(64, 64)] * count, 0.01, False
        for found, expected in zip(long(*arguments), brief(*arguments), strict=True):
            np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
    assert len(long.model._planner.plans) == 1
