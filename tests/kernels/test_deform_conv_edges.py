"""Whole, huge and NaN offsets, determinism, and 64-bit addressing, on each of the Triton paths."""

import functools
import random
from unittest import mock

import pytest
import torch

from steelblocks import deform_conv2d
from steelblocks.kernels.conv.conv import pack
from steelblocks.kernels.deform_conv import deform_conv
from steelblocks.kernels.deform_conv import plan as deform_conv_plan
from tests.gpusim import dry_run
from tests.kernels.cases import Case, compare, launch_only, launches_of, on_triton
from tests.kernels.test_deform_conv import problem
from tests.sampling_table import IMAGE, TABLE

paths = pytest.mark.parametrize(
    ("channels", "outputs"), [(3, None), (16, None), (3, 2)], ids=["depthwise", "cells", "dense"]
)


def small(device, channels, outputs, **settings):
    with torch.device(device):
        return problem((2, channels, 3, 4), outputs, **settings)


def aim(offset, y, x):
    """Points every tap of a padded 3×3 window at (y, x)."""
    taps = offset.detach().unflatten(1, (3, 3, 2))
    index = functools.partial(torch.arange, device=offset.device)
    taps[:, :, :, 0] = y + 1 - index(3)[:, None, None, None] - index(offset.shape[2])[:, None]
    taps[:, :, :, 1] = x + 1 - index(3)[:, None, None] - index(offset.shape[3])


@pytest.mark.parametrize("outputs", [1, 2], ids=["depthwise", "dense"])
@on_triton
def test_whole_offsets(device, outputs):
    table = torch.tensor(TABLE, device=device)
    image = torch.tensor(IMAGE, device=device).expand(len(table), 1, 3, 3)
    offset = table[:, :2, None, None].requires_grad_()
    values = deform_conv2d(image, offset, torch.ones(outputs, 1, 1, 1, device=device), stride=3)[:, 0]
    (slopes,) = torch.autograd.grad(values.sum(), offset)
    torch.testing.assert_close(torch.cat([values.flatten(1), slopes.flatten(1)], 1), table[:, 2:])


@paths
@on_triton
def test_far_offsets_sample_nothing(device, channels, outputs):
    convolve, input, offset, weight, bias, mask = small(device, channels, outputs)
    far = torch.tensor([1e4, -1e4, 1e30, -1e30, torch.inf, -torch.inf, 2**31, 2**32], device=device)
    offset.detach().copy_(far[torch.randint(len(far), offset.shape)])
    offset.detach()[0, ::2] = offset.detach()[1, 1::2] = 0.5  # one far coordinate is enough
    input.detach().fill_(torch.inf)
    result = convolve(input, offset, weight, bias, mask)
    assert torch.equal(result, bias[:, None, None].expand_as(result))
    assert not any(grad.any() for grad in torch.autograd.grad(result.sum(), (input, offset, weight, mask)))


@paths
@on_triton
def test_a_nan_offset_spoils_one_pixel(device, channels, outputs):
    convolve, input, offset, *others = small(device, channels, outputs)
    offset.detach()[1, 5, 2, 1] = torch.nan
    result = convolve(input, offset, *others)
    expected = torch.zeros_like(result, dtype=torch.bool)
    expected[1, :, 2, 1] = True
    assert torch.equal(result.isnan(), expected)
    assert all(grad[0].isfinite().all() for grad in torch.autograd.grad(result.sum(), (input, offset)))


@paths
@on_triton
def test_a_corner_outside_touches_no_other_pixel(device, channels, outputs):
    convolve, input, offset, *others = small(device, channels, outputs)
    offset.detach().fill_(9)
    aim(offset[:1, :, :1], 2.5, 3.5)
    input.detach().fill_(torch.inf)[:, :, 2, 3] = 1
    result = convolve(input, offset, *others)
    assert result.isfinite().all()
    (grad,) = torch.autograd.grad(result, input, torch.full_like(result, torch.inf))
    assert torch.equal(grad[0] != 0, input[0] == 1)
    assert not grad[1].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("outputs", [1, 2], ids=["depthwise", "dense"])
@on_triton
def test_half_precision_keeps_coordinates_exact(device, outputs, dtype):
    stripes = (torch.arange(640, device=device) % 2).view(1, 1, 1, 640).to(dtype)
    offset = stripes.new_tensor([0, 0.25]).view(1, 2, 1, 1).expand(1, 2, 1, 640)
    result = deform_conv2d(stripes, offset, stripes.new_ones(outputs, 1, 1, 1))
    assert torch.equal(result[:, :1], 0.25 + stripes / 2)


def input_gradient(convolve, tensors, grad, **determinism):
    torch.use_deterministic_algorithms(**determinism)
    try:
        return torch.autograd.grad(convolve(*tensors), tensors[0], grad)[0]
    finally:
        torch.use_deterministic_algorithms(False)


@paths
@pytest.mark.parametrize("size", [2.0**-80, 2.0**80])
@on_triton
def test_the_deterministic_gradient_ignores_order(device, channels, outputs, size):
    """With every tap aimed at one point, mirroring the output changes nothing but the order of the additions."""
    convolve, input, offset, weight, _, mask = small(device, channels, outputs, needs=["input"])
    aim(offset, 1.25, 1.5)
    weight = (weight * 64).round() / 64  # with whole gradients, their products are exact
    grad = torch.randint(-4, 5, (2, len(weight), 3, 4), device=device) * size
    exact = input_gradient(convolve, (input, offset, weight, None, mask), grad, mode=True)
    mirrored = input_gradient(convolve, (input, offset, weight, None, mask.flip(2, 3)), grad.flip(2, 3), mode=True)
    assert torch.equal(exact, mirrored)
    wide = [input.detach().double().requires_grad_(), offset.double(), weight.double(), None, mask.double()]
    torch.testing.assert_close(exact / size, input_gradient(convolve, wide, grad.double(), mode=False).float() / size)


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 0])
@on_triton
def test_the_deterministic_gradient_shows_overflow(device, value):
    """A loss scaler finds out about overflow from the gradients."""
    convolve, *tensors = small(device, 3, None, needs=["input"])
    grad = torch.zeros(2, 3, 3, 4, device=device)
    grad[0, 0, 1, 1] = value
    assert input_gradient(convolve, tensors, grad, mode=True).isfinite().all() == (value == 0)


@on_triton
def test_warn_only_warns(device):
    convolve, *tensors = small(device, 3, None, needs=["input"])
    with pytest.warns(UserWarning, match="not deterministic"):
        input_gradient(convolve, tensors, torch.ones(2, 3, 3, 4, device=device), mode=True, warn_only=True)


@pytest.mark.parametrize("outputs", [None, 2], ids=["depthwise", "dense"])
@on_triton
def test_64_bit_offsets(device, outputs):
    with mock.patch.object(deform_conv_plan, "needs_int64", return_value=True):
        compare(Case("wide", lambda: problem((2, 4, 3, 4), outputs, (1, 2), offset_groups=2)), device)


@pytest.mark.parametrize("outputs", [None, 16], ids=["depthwise", "dense"])
def test_huge_deterministic_launches_compile(outputs):
    with torch.device("meta"):
        convolve, *tensors = problem((3, 16, 2**15, 2**15), outputs, dtype=torch.float16)
    grad = tensors[0].new_empty(3, 16, 2**15, 2**15)
    launches = launches_of(lambda: input_gradient(convolve, tensors, grad, mode=True))
    assert all(launch.grid[0] < 2**31 and not launch.binary.spilled for launch in launches)
    assert any("add.u64" in launch.binary.ptx for launch in launches)


@pytest.mark.parametrize(
    ("channels", "outputs", "side"),
    [(64, None, 19), (520, None, 19), (32, 32, 19), (64, 64, 97)],
    ids=["depthwise", "chunked", "dense", "dense-large-map"],
)
def test_a_short_last_batch_compiles_nothing_new(channels, outputs, side):
    """The exception is a deep dense layer whose tiles no longer fill the device: see `tap_sets`."""

    def specialisations(images):
        with dry_run() as launches:
            launch_only(Case("", lambda: problem((images, channels, side, side), outputs, dtype=torch.float16)))
        return set(launches)

    assert specialisations(32) == specialisations(13) == specialisations(1) != set()


def test_a_packed_depthwise_weight_is_not_copied():
    with torch.device("meta"):
        weight = pack(torch.empty(8, 1, 3, 3), in_channels=8)
        assert deform_conv._packed(torch.empty(1, 8, 3, 3), weight).untyped_storage() is weight.untyped_storage()


def random_problem(seed):
    pick = random.Random(seed)
    groups, offset_groups = pick.choice([1, 2, 3]), pick.choice([1, 2, 3, 6])
    shape = pick.randint(1, 2), 6 * pick.choice([1, 2, 3, 8]), pick.randint(3, 6), pick.randint(3, 6)
    window = {name: (pick.randint(1, 2), pick.randint(1, 2)) for name in ("kernel", "stride", "dilation")}
    return problem(
        shape,
        pick.choice([None, groups * pick.randint(1, 5)]),
        groups=groups,
        offset_groups=offset_groups,
        padding=pick.randint(0, 2),
        layout=pick.choice(["channels_last", "contiguous", "sliced"]),
        plain=pick.random() < 0.3,
        step=pick.choice([1 / 64, 1, 64]),
        **window,
    )


@pytest.mark.parametrize("seed", range(6))
@on_triton
def test_random_problems(device, seed):
    compare(Case("random", lambda: random_problem(seed)), device)
