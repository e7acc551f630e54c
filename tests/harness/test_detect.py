import numpy as np
import pytest
import torch

from steelblocks.harness.detect import suppress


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
