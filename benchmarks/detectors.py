"""Detectors with seeded weights, and the check that a step of inference passes before it is timed."""

import copy
import functools

import torch

from steelblocks import create_model, deploy
from steelblocks.bench import machine
from steelblocks.bench.workload import WrongResultError, exact_reference, relative_error, waiting
from tests.weights import as_if_trained

DEVICE = machine.default_device()
ON_GPU = DEVICE.type == "cuda"
CLASSES = 6
CLASS_NAMES = [str(label) for label in range(CLASSES)]
OUTPUT_TOLERANCE = 0.1 if ON_GPU else 1e-3


@functools.cache
def detector(name, **switches):
    torch.manual_seed(0)
    return as_if_trained(create_model(name, CLASSES, **switches), torch.rand(2, 3, 160, 160))


def deployed(model, images):
    fast = deploy(copy.deepcopy(model).to(images.device))
    return torch.inference_mode()(lambda: [fast(images)])


@torch.no_grad()
def expected_output(model, images):
    with exact_reference():
        return (model if images.is_cpu else copy.deepcopy(model).to(images.device))(images)


def checked_inference(model, make_step, shape):
    """The warm step that `make_step(model, images)` gives for random images, and its error against the reference."""
    # LWGA's unpooling jumps where two maxima tie to within rounding, as they do somewhere in about one image of three.
    # Canny's thresholds do likewise.
    jumps = model.config["lwga"] or model.config["stem_edges"] == "canny"
    for _ in range(5 if jumps else 1):
        images = torch.rand(shape, device=DEVICE).contiguous(memory_format=torch.channels_last)
        step = waiting(make_step(model, images), DEVICE)
        for _ in range(3):  # by then, any graph has been captured
            (answer,) = step()
        parts = [2, 2, CLASSES]  # centres, sizes and scores differ in scale
        error = max(map(relative_error, answer.split(parts, 1), expected_output(model, images).split(parts, 1)))
        if error <= OUTPUT_TOLERANCE:
            return step, error
    raise WrongResultError(f"{model.config['name']}'s output is off by {error:.1e}, more than {OUTPUT_TOLERANCE:.0e}")
