"""Whole detectors beside Ultralytics' YOLO11n: deployed, and in a training step with its loss, optimiser and average.

The contenders take turns, with an allocator that keeps its pages.
"""

import copy
import functools

import pytest
import torch

from benchmarks.detectors import CLASSES, DEVICE, ON_GPU, OUTPUT_TOLERANCE, checked_inference, deployed, detector
from benchmarks.peers import FORMATS
from benchmarks.report import OURS
from benchmarks.yolo_peers import INFERENCE_PEERS, ultralytics_training
from steelblocks.bench.cases import Case
from steelblocks.bench.measure import fastest
from steelblocks.bench.workload import exact_reference, relative_error, waiting
from steelblocks.harness.batches import Batch
from steelblocks.harness.images import to_input
from steelblocks.harness.learner import Learner
from steelblocks.harness.loss import detection_loss
from steelblocks.harness.processes import Processes
from steelblocks.harness.recipe import Recipe

TURNS, BATCH_SIZE, TRAINING_SIDE = 3, 32, 640 if ON_GPU else 224
# Rounding moves maxima and the assignment of boxes, so the gradient agrees less closely than the output does.
# Rounding each layer to fp16 moves the LLR gradient by 0.3; an unrelated direction is 1.4 away.
GRADIENT_TOLERANCE = 0.7 if ON_GPU else 5e-2

# Speed-ups over Ultralytics: on a CPU in inference, over its ONNX export and in training; then over its CUDA graph.
TARGETS = {"yolo11n": (1.4, 1.0, 1.3, 1.3), "efas-yolo-n": (1.4, None, 1.2, 1.3), "yolo11n-llr": (1.1, None, 1.0, 1.0)}

pytestmark = pytest.mark.usefixtures("steady_allocator")


def turns(mode):
    for name, (inference, runtime, training, graph) in TARGETS.items():
        if mode == "training":
            shape, targets = (BATCH_SIZE, 3, TRAINING_SIDE, TRAINING_SIDE), {"ultralytics": 1.5 if ON_GPU else training}
        elif ON_GPU:
            shape, targets = (1, 3, 640, 640), {"ultralytics": 3, "ultralytics_graph": graph}
        else:
            shape, targets = (1, 3, 640, 640), {"ultralytics": inference, "onnxruntime": runtime}
        case = Case(name, functools.partial(detector, name), shape, mode, targets)
        for turn in range(1, TURNS + 1):
            for contender in (OURS, *targets):
                yield pytest.param(case, contender, id=f"{case.name}-{contender}-turn{turn}")


def model_name(case, contender):
    return case.label if contender == OURS else "yolo11n"


@functools.cache
def inference_step(name, contender, shape):
    return checked_inference(detector(name), deployed if contender == OURS else INFERENCE_PEERS[contender], shape)


@pytest.mark.parametrize(("case", "contender"), list(turns("deployed")))
def test_inference(case, contender, record):
    record(case, contender, *inference_step(model_name(case, contender), contender, case.shape))


@functools.cache
def training_batch():
    """Three boxes an image, about as many as a mosaic of NEU-DET has."""
    torch.manual_seed(0)
    count = 3 * BATCH_SIZE
    corners = TRAINING_SIDE / 2 * torch.rand(count, 2)
    sizes = TRAINING_SIDE / 2 * torch.empty(count, 2).uniform_(0.2, 1)
    labels, images = torch.randint(CLASSES, (count, 1)), torch.arange(count)[:, None] // 3
    pixels = torch.randint(256, (BATCH_SIZE, TRAINING_SIDE, TRAINING_SIDE, 3), dtype=torch.uint8)
    boxes = torch.cat([corners, corners + sizes, labels, images], 1)
    return Batch(*(t.pin_memory() if ON_GPU else t for t in (pixels, boxes)), BATCH_SIZE)


def direction(tensors):
    return torch.nn.functional.normalize(torch.cat([t.flatten() for t in tensors]), dim=0)


@functools.cache
def expected_training(name):
    model, batch = copy.deepcopy(detector(name)).to(DEVICE).train(), training_batch()
    with exact_reference():
        terms = detection_loss(model(to_input(batch.pixels, 3, DEVICE)), batch.boxes.to(DEVICE))
        gradients = torch.autograd.grad(terms.sum(), [p for p in model.parameters() if p.requires_grad])
    return terms.detach(), direction(gradients)


@functools.cache
def checked_training(name, contender):
    """The learning rate is 0, so each step does the same work, and Adam's first moment points along the gradient."""
    batch, model = training_batch(), copy.deepcopy(detector(name))
    expected_terms, expected_direction = expected_training(name)
    if contender == OURS:
        sizes = {"image_size": TRAINING_SIDE, "batch_size": BATCH_SIZE, "step_images": BATCH_SIZE}
        learner = Learner(model, Recipe(learning_rate=0, **sizes), 1, Processes(DEVICE))
        step, optimizer = functools.partial(learner.learn, 0, batch), learner.optimizer
    else:
        choices = [ultralytics_training(model, batch, DEVICE, memory_format) for memory_format in FORMATS]
        step, model, optimizer = choices[fastest([waiting(choice[0], DEVICE) for choice in choices])]
    step = waiting(step, DEVICE)
    for _ in range(16 if ON_GPU else 1):  # fp16 skips steps until it has found its loss scale
        terms = step()
    moments = direction(optimizer.state[p]["exp_avg"] for p in model.parameters() if p.requires_grad)
    errors = relative_error(terms, expected_terms), relative_error(moments, expected_direction)
    assert errors[0] <= OUTPUT_TOLERANCE
    assert errors[1] <= GRADIENT_TOLERANCE
    return step, max(errors)


@pytest.mark.parametrize(("case", "contender"), list(turns("training")))
def test_training(case, contender, record):
    record(case, contender, *checked_training(model_name(case, contender), contender))
