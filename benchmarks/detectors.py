"""Detectors with seeded weights, and the checks that they pass before they are timed."""

import copy
import functools

import torch

from steelblocks import LWGA, create_model, deploy
from steelblocks.bench import machine
from steelblocks.bench.cases import Case
from steelblocks.bench.check import Expected, WrongResultError, exact_reference
from steelblocks.bench.workload import Workload, waiting, warm
from steelblocks.models.blocks import SPPF, C3k2
from tests.weights import as_if_trained

DEVICE = machine.default_device()
ON_GPU = DEVICE.type == "cuda"
CLASSES = 6
CLASS_NAMES = [str(label) for label in range(CLASSES)]
OUTPUT_TOLERANCE = 0.1 if ON_GPU else 1e-3  # wherever torch's own error in half precision is not the measure


@functools.cache
def detector(name, **switches):
    torch.manual_seed(0)
    model = create_model(name, CLASSES, **switches)
    return as_if_trained(model, torch.rand(2, model.in_channels, 160, 160))


def deployed(model, images, precision=None):
    calibration = [torch.rand(images.shape) for _ in range(4)] if precision == "int8" else None
    fast = deploy(copy.deepcopy(model).to(images.device), precision=precision, calibration=calibration)
    return torch.inference_mode()(lambda: [fast(images)])


def _precision(device, half):
    return torch.autocast(device.type, torch.float16, enabled=half)


@torch.no_grad()
def expected_output(model, images, half=False):
    with exact_reference(), _precision(images.device, half):
        return (model if images.is_cpu else copy.deepcopy(model).to(images.device))(images)


def checked_inference(model, make_step, shape, is_peer=False, half=ON_GPU, tolerance=OUTPUT_TOLERANCE):
    """The warm step that `make_step(model, images)` gives for random images, and its error against the reference."""
    # LWGA's unpooling jumps where two maxima tie to within rounding, as they do somewhere in about one image of three.
    # Canny's thresholds do likewise.
    jumps = model.config["lwga"] or model.config["stem_edges"] == "canny"
    tolerance = None if half and not is_peer else tolerance
    for tries_left in reversed(range(5 if jumps else 1)):
        images = torch.rand(shape, device=DEVICE).contiguous(memory_format=torch.channels_last)
        step = waiting(make_step(model, images), DEVICE)
        rounded = None if tolerance else [expected_output(model, images, half)]
        try:
            return step, Expected([expected_output(model, images)], rounded).check(
                model.config["name"], warm(step), tolerance
            )
        except WrongResultError:
            if not tries_left:
                raise


def _without_maxima(model):
    """A copy without SPPF's pools and without LWGA."""
    model = copy.deepcopy(model)
    for layer in model.model:
        if isinstance(layer, SPPF):
            layer.forward = lambda x, layer=layer: layer.cv2(torch.cat([layer.cv1(x)] * 4, 1))
        elif isinstance(layer, C3k2):
            layer.lwga = None
    return model


def _layer_gradients(model, images, half):
    """The maps, and each layer's gradients for a fixed random gradient of them."""
    model = _without_maxima(model).to(images.device, memory_format=torch.channels_last).train()
    with _precision(images.device, half):
        maps = torch.cat([level.flatten(1) for level in model(images)], 1)
    generator = torch.Generator(images.device).manual_seed(0)
    maps.backward((torch.randn(maps.shape, generator=generator, device=images.device) / 64).half().to(maps.dtype))
    layers = [[p.grad.flatten() for p in layer.parameters() if p.requires_grad] for layer in model.model]
    return [maps.detach(), *(torch.cat(gradients) for gradients in layers if gradients)]


def _lwga_cases(model, images):
    """Each LWGA block of the model, on an input of the shape that it gets there."""
    model, cases = copy.deepcopy(model).eval(), []

    def note(block, inputs):
        shape = len(images), *inputs[0].shape[1:]
        cases.append(Case(f"lwga_{len(cases)}", lambda: copy.deepcopy(block), shape, "training"))

    hooks = [block.register_forward_pre_hook(note) for block in model.modules() if isinstance(block, LWGA)]
    if hooks:
        expected_output(model, images[:1].cpu())
    for hook in hooks:
        hook.remove()
    return cases


def check_backward(model, images, half=ON_GPU):
    """Holds each layer's gradients to the reference's, and gives the largest error.

    Rounding changes the points that the loss, SPPF and LWGA pick, which moves the gradients ten times as far as all
    other rounding does, and would hide a fault. So all three are left out. The first two train on no GPU kernel of
    ours, and each LWGA is checked alone, where both sides get the same input.
    """
    answer = _layer_gradients(model, images, half)
    with exact_reference():
        rounded = _layer_gradients(model, images, half) if half else None
        coarsest = images[:, 0].numel() / model.strides[-1] ** 2
        expected = Expected(_layer_gradients(model, images, False), rounded, coarsest)
    errors = [expected.check(model.config["name"], answer)]
    for case in _lwga_cases(model, images):
        workload = Workload(case, images.device, torch.float16 if half else torch.float32)
        errors.append(workload.check(workload.ours()()))
    return max(errors)
