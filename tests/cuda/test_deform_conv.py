"""The CUDA kernels against the fp64 reference. They run on a GPU, and test_build.py runs them on the host too."""

import math
import os
import random

import pytest
import torch

from steelblocks import deform_conv2d
from steelblocks.ops.deform_conv import operation
from steelblocks.ops.window import flatten, output_shape
from tests.sampling_table import IMAGE, TABLE

pytestmark = [] if "STEELBLOCKS_CUDA_EMULATOR" in os.environ else pytest.mark.gpu

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
NAMES = ("input", "offset", "weight", "bias", "mask")


def problem(device, shape=(1, 8, 4, 5), groups=1, kernel=(3, 3), stride=(1, 1), padding=(1, 1), dilation=(1, 1)):
    """Offsets are multiples of 1/8, so some are whole, and every precision agrees on the pixels around them."""
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    x, weight = torch.randn(shape), torch.randn(shape[1], 1, *kernel)
    mask = torch.rand(shape[0], groups * math.prod(kernel), *output_shape(x.shape, weight.shape, flatten(**window))[2:])
    offset = (12 * torch.randn_like(mask.repeat(1, 2, 1, 1))).round() / 8
    tensors = dict(zip(NAMES, (x, offset, weight, torch.randn(shape[1]), mask), strict=True))
    return {name: t.to(device) for name, t in tensors.items()}, window


def evaluate(tensors, window, wanted, grad):
    leaves = {name: t.detach().requires_grad_(name in wanted) for name, t in tensors.items()}
    result = deform_conv2d(**leaves, **window)
    return [result, *torch.autograd.grad(result, [leaves[name] for name in wanted], grad.to(result.dtype))]


def compare(tensors, window, wanted=None, grad=None):
    wanted, x = wanted or list(tensors), tensors["input"]
    assert operation.backend(*(tensors.get(name) for name in NAMES), **window) == "cuda"
    if grad is None:
        grad = torch.randn(*x.shape[:2], *tensors["offset"].shape[2:]).to(x)
    actual = evaluate(tensors, window, wanted, grad)
    expected = evaluate({name: t.double() for name, t in tensors.items()}, window, wanted, grad)
    for name, mine, exact in zip(["result", *wanted], actual, expected, strict=True):
        assert mine.dtype == tensors.get(name, x).dtype
        bound = TOLERANCES.get(mine.dtype, TOLERANCES[torch.float32]) * max(exact.abs().max().item(), 1)
        torch.testing.assert_close(
            mine.double(), exact, rtol=0, atol=bound, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(
    ("channels", "groups"),
    [(1, 1), (5, 1), (3, 3), (24, 1), (48, 3), (33, 1), (34, 34), (272, 1)],
)
def test_every_division_of_the_channels(device, dtype, channels, groups):
    tensors, window = problem(device, (2, channels, 2, 3), groups, kernel=(2, 3), padding=(0, 1))
    compare({name: t.to(dtype) for name, t in tensors.items()}, window)


@pytest.mark.parametrize("seed", range(10))
def test_random_windows(device, seed):
    choose = random.Random(seed)
    groups = choose.choice([1, 2])
    shape = (choose.randint(1, 2), groups * choose.choice([1, 3, 4, 8]), choose.randint(5, 9), choose.randint(5, 9))
    ranges = {"kernel": (1, 3), "stride": (1, 2), "padding": (0, 2), "dilation": (1, 2)}
    window = {name: (choose.randint(*span), choose.randint(*span)) for name, span in ranges.items()}
    tensors, window = problem(device, shape, groups, **window)
    del tensors[choose.choice(["bias", "mask"])]
    compare(tensors, window)


def test_more_taps_than_lanes(device):
    compare(*problem(device, (1, 72, 2, 2), kernel=(7, 7), padding=(3, 3)))


def test_several_runs_of_pixels(device):
    compare(*problem(device, (3, 8, 7, 7), kernel=(1, 2)))


@pytest.mark.parametrize("wanted", NAMES)
def test_one_gradient_alone(device, wanted):
    compare(*problem(device), wanted=[wanted])


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float16, torch.float32, torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.float16, torch.bfloat16, torch.float16, torch.float64),
    ],
)
def test_mixed_dtypes(device, dtypes):
    tensors, window = problem(device)
    compare({name: t.to(dtype) for (name, t), dtype in zip(tensors.items(), dtypes, strict=True)}, window)


def channel_slice(start):
    def layout(t):
        wide = t.new_full((len(t), t.shape[1] + 8, *t.shape[2:]), math.nan).to(memory_format=torch.channels_last)
        return wide[:, start : start + t.shape[1]].copy_(t)

    return layout


LAYOUTS = {
    "channels-last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "aligned slice": channel_slice(4),
    "misaligned slice": channel_slice(1),
    "transposed": lambda t: t.mT.contiguous().mT,
    "expanded": lambda t: t[:1, :1, :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(device, layout):
    tensors, window = problem(device, (2, 8, 3, 4))
    tensors = {name: layout(t) if t.dim() == 4 else t for name, t in tensors.items()}
    compare(tensors, window, grad=layout(torch.randn(2, 8, 3, 4, device=device)))


def test_derivatives_at_whole_coordinates_and_borders(device):
    image = torch.tensor([[IMAGE]], device=device)
    for y, x, *expected in TABLE:
        offset = image.new_tensor([y, x]).reshape(1, 2, 1, 1).requires_grad_()
        value = deform_conv2d(image, offset, image.new_ones(1, 1, 1, 1), stride=3)
        value.backward()
        assert [value.item(), *offset.grad.flatten().tolist()] == expected


def test_half_precision_keeps_its_coordinates_on_a_wide_map(device):
    tensors, window = problem(device, (1, 1, 1, 640), kernel=(1, 1), padding=(0, 0))
    tensors["offset"].zero_()[:, 1] = 0.25
    compare({name: t.bfloat16() for name, t in tensors.items()}, window)


@pytest.mark.parametrize("far", [1e4, -1e30, math.inf, -math.inf])
def test_a_far_offset_samples_zero_and_reads_nothing(device, far):
    tensors, window = problem(device)
    tensors["input"].fill_(math.inf)
    tensors["offset"][:, 1::2] = far
    result, *gradients = evaluate(tensors, window, NAMES[:3], torch.ones_like(tensors["input"]))
    assert torch.equal(result, tensors["bias"][:, None, None].expand_as(result))
    assert not any(gradient.any() for gradient in gradients)


def test_a_nan_offset_spoils_one_pixel(device):
    tensors, window = problem(device)
    tensors["offset"][0, 3, 1, 2] = math.nan
    result, *_ = evaluate(tensors, window, NAMES, torch.ones_like(tensors["input"]))
    assert result.isnan().nonzero()[:, 2:].tolist() == [[1, 2]] * 8


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode_with_every_tap_on_one_point(device, deterministic):
    tensors, window = problem(device, (1, 4, 8, 9), kernel=(1, 1), padding=(0, 0))
    rows, columns = torch.meshgrid(torch.arange(8.0), torch.arange(9.0), indexing="ij")
    tensors["offset"][0] = torch.stack([2.25 - rows, 3.5 - columns])
    grad = torch.randn_like(tensors["input"])
    deterministic(True)
    compare(tensors, window)
    compare(*problem(device, groups=2))
    first, *others = (evaluate(tensors, window, NAMES, grad) for _ in range(3))
    for other in others:
        assert all(map(torch.equal, first, other))


def test_warn_only_warns(device, deterministic):
    deterministic(True, warn_only=True)
    with pytest.warns(UserWarning, match="deterministic"):
        compare(*problem(device))
