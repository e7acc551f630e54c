"""A detector that holds every block learns on the fused kernels as it does on the references."""

import copy

import torch

import steelblocks
from steelblocks.harness.training.batches import Batch
from steelblocks.harness.training.learner import Learner
from steelblocks.harness.training.processes import Processes
from steelblocks.harness.training.recipe import Recipe

STEPS, IMAGES, SIDE = 200, 4, 64


def patches():
    """Noise with one bright or dark rectangle in each picture."""
    pixels = torch.randint(100, 156, (IMAGES, SIDE, SIDE, 1), dtype=torch.uint8)
    corners, labels = torch.randint(0, 20, (IMAGES, 2)), torch.arange(IMAGES) % 2
    boxes = torch.cat([corners, corners + torch.randint(30, 44, (IMAGES, 2))], 1)
    for picture, (left, top, right, bottom), label in zip(pixels, boxes, labels, strict=True):
        picture[top:bottom, left:right] = 255 * label
    return Batch(pixels, torch.column_stack([boxes, labels, torch.arange(IMAGES)]).float(), IMAGES)


def test_the_loss_follows_the_references():
    model = steelblocks.create_model("efas-yolo-n", 2, dlka=True, dlka_kernel_sizes=(3, 3), lwga=True, repconv=True)
    batches, curves = [patches() for _ in range(STEPS)], []
    recipe = Recipe(epochs=20, image_size=SIDE, batch_size=IMAGES, step_images=IMAGES, learning_rate=2e-4)
    for backend in ("cpu", "reference"):
        learner = Learner(copy.deepcopy(model), recipe, STEPS // recipe.epochs, Processes(torch.device("cpu")))
        with steelblocks.use_backend(backend):
            curves.append(torch.stack([learner.learn(number, batch).sum() for number, batch in enumerate(batches)]))
    fused, reference = curves
    torch.testing.assert_close(fused[:3], reference[:3], rtol=1e-3, atol=0)
    # Rounding soon changes which points are assigned, so later steps agree only on average.
    fused, reference = (curve.view(5, -1).mean(1) for curve in curves)
    torch.testing.assert_close(fused, reference, rtol=0.15, atol=0)
    assert fused[-1] < 0.6 * fused[0]
