"""Whole detectors beside Ultralytics' YOLO11n: deployed, and in a training step with its loss, optimiser and average.

The contenders take turns, with an allocator that keeps its pages.
"""

import copy
import ctypes
import functools
import platform

import pytest
import torch

from benchmarks.peers import FORMATS
from benchmarks.report import OURS
from benchmarks.yolo_peers import INFERENCE_PEERS, ultralytics_training
from steelblocks import create_model, deploy
from steelblocks.bench import machine
from steelblocks.bench.cases import Case
from steelblocks.bench.measure import fastest
from steelblocks.bench.workload import exact_reference, relative_error, waiting
from steelblocks.harness.batches import Batch
from steelblocks.harness.images import to_input
from steelblocks.harness.learner import Learner
from steelblocks.harness.loss import detection_loss
from steelblocks.harness.processes import Processes
from steelblocks.harness.recipe import Recipe
from tests.weights import as_if_trained

DEVICE = machine.default_device()
ON_GPU = DEVICE.type == "cuda"
TURNS, CLASSES, BATCH_SIZE, TRAINING_SIDE = 3, 6, 32, 640 if ON_GPU else 224
# Rounding moves maxima and the assignment of boxes, so the gradient agrees less closely than the output does.
# Rounding each layer to fp16 moves the LLR gradient by 0.3; an unrelated direction is 1.4 away.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = (0.1, 0.7) if ON_GPU else (1e-3, 5e-2)

# Speed-ups over Ultralytics: on a CPU in inference, over its ONNX export and in training; then over its CUDA graph.
TARGETS = {"yolo11n": (1.4, 1.0, 1.3, 1.3), "efas-yolo-n": (1.4, None, 1.2, 1.3), "yolo11n-llr": (1.1, None, 1.0, 1.0)}

pytestmark = pytest.mark.usefixtures("steady_allocator")


@pytest.fixture(scope="module")
def steady_allocator():
    """As MALLOC_TRIM_THRESHOLD_ and MALLOC_MMAP_MAX_ would: page faults otherwise move a ratio by up to a third."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        assert mallopt(trim_threshold, -1)
        assert mallopt(mmap_max, 0)


@functools.cache
def detector(name):
    torch.manual_seed(0)
    return as_if_trained(create_model(name, CLASSES), torch.rand(2, 3, 160, 160))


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


def ours(model, images):
    deployed = deploy(model)
    return torch.inference_mode()(lambda: [deployed(images)])


@functools.cache
def checked_inference(name, contender, shape):
    model = detector(name)
    on_device = copy.deepcopy(model).to(DEVICE)
    # LWGA's unpooling jumps where two maxima tie to within rounding, as they do somewhere in about one image of three.
    for _ in range(5):
        images = torch.rand(shape, device=DEVICE).contiguous(memory_format=torch.channels_last)
        with exact_reference(), torch.no_grad():
            expected = on_device(images)
        step = waiting(
            ours(on_device, images) if contender == OURS else INFERENCE_PEERS[contender](model, images), DEVICE
        )
        for _ in range(3):  # by then, any graph has been captured
            (answer,) = step()
        parts = [2, 2, CLASSES]  # centres, sizes and scores differ in scale
        error = max(map(relative_error, answer.split(parts, 1), expected.split(parts, 1)))
        if error <= OUTPUT_TOLERANCE or not model.config["lwga"]:
            break
    assert error <= OUTPUT_TOLERANCE
    return step, error


@pytest.mark.parametrize(("case", "contender"), list(turns("deployed")))
def test_inference(case, contender, record):
    record(case, contender, *checked_inference(model_name(case, contender), contender, case.shape))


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
