"""Whole detectors beside Ultralytics' YOLO11n: deployed, and in a training step with its loss, optimiser and average.

The contenders take turns, with an allocator that keeps its pages.
"""

import copy
import functools

import pytest
import torch

from benchmarks.detectors import (
    CLASSES,
    DEVICE,
    ON_GPU,
    OUTPUT_TOLERANCE,
    check_backward,
    checked_inference,
    deployed,
    detector,
)
from benchmarks.peers import FORMATS, contests
from benchmarks.report import OURS
from benchmarks.targets import TimedCase
from benchmarks.yolo_peers import INFERENCE_PEERS, ultralytics_training
from steelblocks import use_backend
from steelblocks.bench.check import exact_reference, relative_error
from steelblocks.bench.measure import fastest
from steelblocks.bench.workload import waiting
from steelblocks.harness.data.images import to_input
from steelblocks.harness.training.batches import Batch
from steelblocks.harness.training.learner import Learner
from steelblocks.harness.training.loss import detection_loss
from steelblocks.harness.training.processes import Processes
from steelblocks.harness.training.recipe import Recipe

TURNS, BATCH_SIZE, TRAINING_SIDE = 3, 32, 640 if ON_GPU else 224
STEP_TOLERANCE = 5e-2  # between the gradient that the optimiser gets, and one from eager calls of the same kernels

NAMES = ("yolo11n", "efas-yolo-n", "yolo11n-llr")
# Seeded weights lose far more to rounding than trained ones. docs/predicting.md has the scores of those.
ROUNDED_TOLERANCES = {"bf16": 0.1, "openvino": 0.1, "int8": 0.3, "openvino_int8": 0.5}

pytestmark = pytest.mark.usefixtures("steady_allocator")


def _inference_targets(name):
    """For each precision and side, the speed-up that we aim for over each of stock YOLO11n's ways to run."""
    is_llr = name.endswith("llr")
    if ON_GPU:
        return {("", 640): {"ultralytics": 3, "ultralytics_graph": 1 if is_llr else 1.3}}
    exact = {"ultralytics": 1.1 if is_llr else 1.4, "compiled": None, "onnxruntime": 1, "openvino_fp32": None}
    targets = {("", 640): exact}
    for side, bf16, int8, llr_int8 in ((640, 1.4, 2, 1.3), (224, 1.2, 1.5, 1)):
        targets["bf16", side] = {"openvino": None if is_llr else bf16}
        targets["int8", side] = dict.fromkeys(("openvino", "openvino_int8"), llr_int8 if is_llr else int8)
    return targets


def _training_targets(name):
    """The peer is under the same autocast."""
    if ON_GPU:
        return {("", TRAINING_SIDE): {"ultralytics": 1.5}}
    gains = {"": (1.3, 1.2, 1.0), "bf16": (1.6, 1.5, 1.2)}
    return {(precision, TRAINING_SIDE): {"ultralytics": gains[precision][NAMES.index(name)]} for precision in gains}


def cases(mode):
    batch, targets_of = (BATCH_SIZE, _training_targets) if mode == "training" else (1, _inference_targets)
    for name in NAMES:
        for (precision, side), targets in targets_of(name).items():
            build, variant = functools.partial(detector, name), precision and f"-{precision}-{side}"
            yield TimedCase(name, build, (batch, 3, side, side), mode, variant=variant, targets=targets)


def precision_of(case):
    return case.variant.split("-")[1] if case.variant else None


def turns(cases):
    return contests(cases, lambda case: [*case.targets, *["reference"] * (not case.variant)], TURNS)


def untuned_cases():
    """`yolo11n` in the narrow formats, on inputs that no kernel was tuned on."""
    shapes = {"batch": (8, 3, 320, 320), "grey": (1, 1, 640, 640), "wide": (1, 3, 768, 3072)}
    for precision, peers in (("bf16", ["openvino"]), ("int8", ["openvino", "openvino_int8"])):
        for name, shape in shapes.items():
            build, variant = functools.partial(detector, "yolo11n", in_channels=shape[1]), f"-{precision}-{name}"
            yield TimedCase("yolo11n", build, shape, "deployed", variant=variant, targets=dict.fromkeys(peers, 1))


INFERENCE, TRAINING = [*cases("deployed"), *([] if ON_GPU else untuned_cases())], list(cases("training"))


def model_name(case, contender):
    return "yolo11n" if contender in case.targets else case.label


def on_reference(model, images):
    return use_backend("reference")(deployed(model, images))


@functools.cache
def inference_step(name, contender, shape, precision=None):
    ours = functools.partial(deployed, precision=precision)
    make_step = (INFERENCE_PEERS | {OURS: ours, "reference": on_reference})[contender]
    tolerance = ROUNDED_TOLERANCES.get(precision or contender, OUTPUT_TOLERANCE)
    model = detector(name) if shape[1] == 3 else detector(name, in_channels=shape[1])
    return checked_inference(model, make_step, shape, is_peer=contender != OURS, tolerance=tolerance)


@turns(INFERENCE)
def test_inference(case, contender, record):
    precision = precision_of(case) if contender == OURS else None
    record(case, contender, *inference_step(model_name(case, contender), contender, case.shape, precision))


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


def eager_pass(name, half):
    """The loss terms, and the parameters of the copy of the model that gave them."""
    model, batch = copy.deepcopy(detector(name)).to(DEVICE, memory_format=torch.channels_last).train(), training_batch()
    with torch.autocast(DEVICE.type, torch.float16, enabled=half):
        maps = model(to_input(batch.pixels, 3, DEVICE))
    return detection_loss(maps, batch.boxes.to(DEVICE)), [p for p in model.parameters() if p.requires_grad]


@functools.cache
@torch.no_grad()
def expected_terms(name):
    with exact_reference():
        return eager_pass(name, half=False)[0]


def checked_loss(name, step, precision=None):
    """The warm step, and the error of its loss terms."""
    step = waiting(step, DEVICE)
    for _ in range(16 if ON_GPU else 1):  # fp16 skips steps until it has found its loss scale
        terms = step()
    error = relative_error(terms, expected_terms(name))
    assert error <= ROUNDED_TOLERANCES.get(precision, OUTPUT_TOLERANCE)
    return step, error


def learner_of(name, precision=None):
    """The learning rate is 0, so each step does the same work, and Adam's first moment points along the gradient."""
    sizes = {"image_size": TRAINING_SIDE, "batch_size": BATCH_SIZE, "step_images": BATCH_SIZE}
    sizes |= {"precision": precision} if precision else {}
    return Learner(copy.deepcopy(detector(name)), Recipe(learning_rate=0, **sizes), 1, Processes(DEVICE))


@functools.lru_cache(maxsize=1)  # each holds gigabytes
def our_training(name, precision=None):
    """The kernels are held to the reference, and then the whole step to the kernels. In bf16, the loss is."""
    learner, batch = learner_of(name, precision), training_batch()
    step, loss_error = checked_loss(name, functools.partial(learner.learn, 0, batch), precision)
    if precision:
        return step, loss_error
    gradient_error = check_backward(detector(name), to_input(batch.pixels, 3, DEVICE))
    terms, parameters = eager_pass(name, ON_GPU)
    gradients = torch.autograd.grad(terms.sum() * BATCH_SIZE * learner.scaler.get_scale(), parameters)
    moments = [learner.optimizer.state[p]["exp_avg"] for p in learner.parameters.values()]
    assert relative_error(direction(moments), direction(gradients)) <= STEP_TOLERANCE
    return step, max(loss_error, gradient_error)


def reference_training(name):
    with use_backend("reference"):
        learner = learner_of(name)
    return checked_loss(name, use_backend("reference")(functools.partial(learner.learn, 0, training_batch())))


@functools.cache
def peer_training(name, precision=None):
    """Its loss shows that it does the same work; its gradients are autograd's own."""
    steps = [
        ultralytics_training(detector(name), training_batch(), DEVICE, layout, bool(precision)) for layout in FORMATS
    ]
    return checked_loss(name, steps[fastest([waiting(step, DEVICE) for step in steps])], precision)


@turns(TRAINING)
def test_training(case, contender, record):
    make_step = {OURS: our_training, "reference": reference_training, "ultralytics": peer_training}[contender]
    record(case, contender, *make_step(model_name(case, contender), *filter(None, [precision_of(case)])))


@contests([case for case in (*INFERENCE, *reversed(TRAINING)) if not case.variant], lambda case: [])
def test_profile(case, contender, profile):
    step, _ = our_training(case.label) if case.training else inference_step(case.label, OURS, case.shape)
    profile(case, step)
