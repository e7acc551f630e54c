from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steelblocks.harness.training import loss
from steelblocks.harness.training.loss import detection_loss

CLASSES = 4


@pytest.fixture(scope="module")
def peer():
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = tasks.DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False)
    model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
    return model.init_criterion()


def random_batch(boxes, height, width, images=3):
    """Predictions near a plausible size, and boxes that crowd each other, some thin. The last image has none."""
    maps = [torch.randn(images, 64 + CLASSES, height // s, width // s) for s in (8, 16, 32)]
    for level in maps:
        level[:, :64] -= torch.arange(16.0).repeat(4)[:, None, None] * 0.4
    size = torch.tensor([width, height])
    sides = (torch.rand(boxes, 2) ** 2 * 0.8 + 0.01) * size
    corner = torch.rand(boxes, 2) * (size - sides)
    labels, image = torch.randint(CLASSES, (boxes, 1)), torch.randint(images - 1, (boxes, 1)).sort(0).values
    return [level.requires_grad_() for level in maps], torch.cat([corner, corner + sides, labels, image], 1)


@pytest.mark.parametrize(
    ("boxes", "height", "width"), [(0, 64, 64), (1, 64, 64), (9, 96, 160), (60, 224, 224), (40, 64, 64)]
)
@pytest.mark.parametrize("seed", range(3))
def test_loss_and_gradients_equal_ultralytics(peer, boxes, height, width, seed):
    torch.manual_seed(seed)
    maps, truth = random_batch(boxes, height, width)
    flat = torch.cat([level.flatten(2) for level in maps], 2)
    centred = torch.cat([(truth[:, :2] + truth[:, 2:4]) / 2, truth[:, 2:4] - truth[:, :2]], 1)
    batch = {"batch_idx": truth[:, 5], "cls": truth[:, 4:5], "bboxes": centred / torch.tensor([width, height] * 2)}
    expected = peer({"boxes": flat[:, :64], "scores": flat[:, 64:], "feats": maps}, batch)[0]
    actual = detection_loss(maps, truth) * len(maps[0])
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    gradients = [torch.autograd.grad(terms.sum(), maps) for terms in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_no_shape_or_branch_depends_on_a_value():
    """A meta tensor has no values, so whatever would make a GPU wait raises here."""
    maps, truth = random_batch(9, 64, 64)
    maps = [level.detach().to("meta").requires_grad_() for level in maps]
    detection_loss(maps, truth.to("meta")).sum().backward()
    assert [level.grad.shape for level in maps] == [level.shape for level in maps]


def test_the_order_of_the_boxes_does_not_matter():
    maps, truth = random_batch(20, 96, 96)
    torch.testing.assert_close(detection_loss(maps, truth[torch.randperm(20)]), detection_loss(maps, truth))


def test_no_tensor_grows_with_boxes_times_points(monkeypatch):
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    maps, truth = random_batch(1000, 96, 96)
    at_once = detection_loss(maps, truth)
    monkeypatch.setattr(loss, "PAIRS", 30_000)
    with Sizes() as sizes:
        torch.testing.assert_close(detection_loss(maps, truth), at_once)
    assert sizes.largest == sum(level.numel() for level in maps)
