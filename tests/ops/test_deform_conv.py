"""The deformable convolution's values, on the kernels and on the reference, against torchvision and by hand."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision

from steelblocks import deform_conv2d, use_backend
from tests.maps import LAYOUTS, assert_all_close, feature_map, laid_out, result_and_gradients, widened
from tests.sampling_table import IMAGE, TABLE


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with use_backend(request.param):
        yield request.param


def random_case(seed):
    """The arguments of a call. Offsets are zero, whole or fractional in turn, and some point far outside."""
    r = random.Random(seed)
    channels = r.choice([1, 3, 6, 16, 20, 48, 70, 132])
    groups = r.choice([g for g in (1, 1, 2, 3, channels, channels) if channels % g == 0])
    outputs = groups * (r.choice([1, 1, 2]) if groups == channels > 1 else r.choice([1, 5, 16, 35]))
    offset_groups = r.choice([g for g in (1, 1, 2, 3, channels) if channels % g == 0])
    kernel, stride, padding, dilation = (
        (r.randint(a, b), r.randint(a, b)) for a, b in ((1, 3), (1, 2), (0, 3), (1, 2))
    )
    n, size = r.randint(1, 3), (r.randint(5, 9), r.randint(5, 16))
    out = [
        (s + 2 * p - d * (k - 1) - 1) // t + 1
        for s, p, d, k, t in zip(size, padding, dilation, kernel, stride, strict=True)
    ]
    points = offset_groups * math.prod(kernel)

    def tensor(*shape):
        return feature_map(*shape, layout=r.choice(LAYOUTS), grad=r.random() < 0.8)

    offset = torch.randn(n, 2 * points, *out) * 3
    offset = laid_out([offset * 0, offset.round(), offset][seed % 3], r.choice(LAYOUTS)).requires_grad_(
        r.random() < 0.8
    )
    input, weight = tensor(n, channels, *size), tensor(outputs, channels // groups, *kernel)
    mask = tensor(n, points, *out) if seed % 2 else None
    bias = torch.randn(outputs, requires_grad=True) if r.random() < 0.5 or not input.requires_grad else None
    return input, offset, weight, bias, stride, padding, dilation, mask


def equals_torchvision(seed):
    arguments = random_case(seed)
    actual = result_and_gradients(deform_conv2d, *arguments, layout=LAYOUTS[seed % 4])
    plain = [
        laid_out(x.detach(), "contiguous").requires_grad_(x.requires_grad) if getattr(x, "ndim", 0) == 4 else x
        for x in arguments
    ]
    assert_all_close(actual, result_and_gradients(torchvision.ops.deform_conv2d, *plain, layout="contiguous"), 2e-5)
    assert (actual[0].stride(1) == 1) == (arguments[0].stride(1) == 1) or 1 in actual[0].shape[1:]


def test_kernels_equal_torchvision(instruction_set):
    with use_backend("cpu"):
        for seed in range(48):
            equals_torchvision(seed)


def test_bfloat16_maps(instruction_set):
    """Depthwise, each result is rounded once. Other weights also round both operands of their products."""
    for seed in range(32):
        input, offset, weight, bias, *window, mask = random_case(seed)
        maps = [
            x if x is None else x.detach().bfloat16().requires_grad_(x.requires_grad) for x in (input, offset, mask)
        ]
        maps[1] = offset if seed % 5 == 0 else maps[1]

        def convolve(input, offset, mask, weight, bias, window=window):
            return deform_conv2d(input, offset, weight, bias, *window, mask)

        actual = result_and_gradients(convolve, *maps, weight, bias, layout=LAYOUTS[seed % 4])
        roundings = 1.01 if weight.shape[:2] == (input.shape[1], 1) else 3
        assert actual[0].dtype == torch.bfloat16
        assert_all_close(actual, result_and_gradients(convolve, *widened(*maps, weight, bias)), roundings * 2**-8)


@pytest.mark.parametrize("channels", [16, 32, 64])
def test_bfloat16_with_one_slab_and_more_filters_than_pixels(instruction_set, channels):
    """Its sums stay in tiles, so there is no map of them to clear. `make asan` sees a write to one."""
    input, offset, weight = torch.randn(1, channels, 3, 3), torch.randn(1, 2, 3, 3), torch.randn(20, channels, 1, 1)
    actual = deform_conv2d(input.bfloat16(), offset, weight)
    assert_all_close([actual], [deform_conv2d(input.bfloat16().float(), offset, weight)], 3 * 2**-8)


def test_reference_equals_torchvision():
    with use_backend("reference"):
        for seed in range(24):
            equals_torchvision(seed)


def layer(groups, n=2, channels=4, size=(6, 7), kernel=3, dtype=torch.float32):
    """Input, offset, weight and bias for padding that keeps the size."""
    return [
        feature_map(n, channels, *size, dtype=dtype),
        feature_map(n, 2 * kernel**2, *size, dtype=dtype),
        feature_map(channels, channels // groups, kernel, kernel, dtype=dtype),
        torch.randn(channels, dtype=dtype, requires_grad=True),
    ]


def padded(input, offset, weight, bias=None, mask=None):
    return deform_conv2d(input, offset, weight, bias, padding=weight.shape[2] // 2, mask=mask)


each_kind = pytest.mark.parametrize("groups", [1, 4], ids=["dense", "depthwise"])


@pytest.mark.parametrize(("groups", "n"), [(1, 1), (1, 3), (2, 4), (96, 1), (96, 4)])
def test_work_shared_among_threads(instruction_set, groups, n):
    tensors = [*layer(groups, n, 96, (23, 19)), feature_map(n, 9, 23, 19)]
    with use_backend("reference"):
        expected = result_and_gradients(padded, *tensors)
    assert_all_close(result_and_gradients(padded, *tensors), expected)


@pytest.mark.parametrize("offset_groups", [1, 4])
def test_weights_that_outweigh_the_maps(instruction_set, offset_groups):
    input, _, weight, bias = layer(1, 2, 200, (3, 4))
    tensors = input, feature_map(2, 18 * offset_groups, 3, 4), weight, bias, feature_map(2, 9 * offset_groups, 3, 4)
    with use_backend("reference"):
        expected = result_and_gradients(padded, *tensors)
    assert_all_close(result_and_gradients(padded, *tensors), expected)


@pytest.mark.parametrize("outputs", [1, 2], ids=["depthwise", "dense"])
@pytest.mark.parametrize("row", TABLE, ids=str)
def test_value_and_right_hand_derivative(backend, outputs, row):
    (y, x, *expected), image = row, torch.tensor([[IMAGE]])
    offset = torch.tensor([float(y), x]).reshape(1, 2, 1, 1).requires_grad_()
    value = deform_conv2d(image, offset, torch.ones(outputs, 1, 1, 1), stride=3)[0, 0].sum()
    assert [value.item(), *torch.autograd.grad(value, offset)[0].flatten().tolist()] == expected


@each_kind
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float16, 2**-11), (torch.bfloat16, 2**-8)])
def test_half_precision_keeps_coordinates_in_fp32(backend, groups, dtype, rounding):
    tensors = layer(groups, 1, size=(2, 640), dtype=dtype)
    tensors[1].data.fill_(0.25)
    actual = result_and_gradients(padded, *tensors)
    assert {x.dtype for x in actual} == {dtype}
    assert_all_close(actual, result_and_gradients(padded, *widened(*tensors)), 1.01 * rounding)


@each_kind
def test_autocast_and_mixed_dtypes(backend, groups):
    input, offset, weight, bias = layer(groups)
    predictor = torch.nn.Conv2d(4, 18, 3, padding=1)
    with torch.autocast("cpu", torch.bfloat16):
        result = padded(input, predictor(input), weight, bias)
    result.float().square().sum().backward()
    assert result.dtype == input.dtype
    assert all(x.grad.dtype == torch.float32 and x.grad.any() for x in (weight, bias, predictor.weight))
    mixed = [input.detach().half().requires_grad_(), offset, weight, bias]
    actual = result_and_gradients(padded, *mixed)
    assert [x.dtype for x in actual] == [torch.float16] * 2 + [torch.float32] * 3
    assert_all_close(actual, result_and_gradients(padded, *widened(*mixed)), 2**-10)


@each_kind
@pytest.mark.parametrize("shift", [1e4, -1e4, 3e9, 1e30, math.inf, -math.inf])
def test_huge_offsets_sample_zero(backend, groups, shift):
    tensors = layer(groups)
    tensors[1].data[0, ::2] = tensors[1].data[1, 1::2] = shift
    result, *grads, grad_bias = result_and_gradients(padded, *tensors)
    assert torch.equal(result, tensors[3].detach()[:, None, None].expand_as(result))
    assert not any(grad.any() for grad in grads)
    assert grad_bias.isfinite().all()


@each_kind
def test_nan_offset_spoils_only_its_pixel(backend, groups):
    tensors = layer(groups)
    tensors[1].data[1, 5, 2, 3] = math.nan
    result, grad_input, *_ = result_and_gradients(padded, *tensors)
    assert result[1, :, 2, 3].isnan().all()
    assert result.isnan().sum() == 4
    assert grad_input.isfinite().all()


@each_kind
def test_corners_outside_read_no_real_data(backend, groups):
    input, offset, weight, _ = layer(groups, 1, kernel=1)
    input.data[:, :, 0, 0] = input.data[:, :, 2, 0] = input.data[:, :, -1, -1] = math.inf
    offset.data.fill_(50)
    offset.data[0, :, 1, 6] = torch.tensor([0.5, 0.5])  # its right-hand corners are where row 2 begins in memory
    assert deform_conv2d(input, offset, weight).isfinite().all()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 0}, "stride must be .* from 1"),
        ({"dilation": (1, 0)}, "dilation must be .* from 1"),
        ({"padding": -1}, "padding must be .* from 0"),
        ({"padding": 2**40}, "padding must be .* to 16777216"),
        ({"padding": (1, 1, 1)}, "padding must be one or two"),
        ({"stride": 1.5}, "stride must be one or two integers"),
        ({"dilation": 9}, "at least 1×1"),
        ({"input": (4, 6, 7)}, "input must have 4 dimensions"),
        ({"weight": (4, 3, 3, 3)}, r"multiple of weight.shape\[1\], 3"),
        ({"weight": (5, 2, 3, 3)}, "multiple of the 2 weight groups"),
        ({"weight": (4, 4, 0, 3)}, "at least 1 channel and 1 tap"),
        ({"offset": (2, 17, 4, 5)}, "multiple of 18 channels"),
        ({"offset": (2, 54, 4, 5)}, "multiple of the 3 offset groups"),
        ({"offset": (2, 18, 6, 7)}, r"offset must have shape \(2, 18, 4, 5\)"),
        ({"offset": (1, 18, 4, 5)}, r"offset must have shape \(2, 18, 4, 5\)"),
        ({"mask": (2, 18, 4, 5)}, r"mask must have shape \(2, 9, 4, 5\)"),
        ({"bias": (3,)}, r"bias must have shape \(4,\)"),
    ],
)
def test_wrong_arguments_are_named(device, change, message):
    arguments = {"input": (2, 4, 6, 7), "offset": (2, 18, 4, 5), "weight": (4, 4, 3, 3)} | change
    for name in arguments.keys() & {"input", "offset", "weight", "bias", "mask"}:
        arguments[name] = torch.zeros(arguments[name], device=device)
    with pytest.raises(ValueError, match=message):
        deform_conv2d(**arguments)


def test_mixed_devices_and_integer_tensors_are_refused():
    input, offset, weight, _ = layer(1)
    with pytest.raises(ValueError, match="offset must be on the input's device, cpu"):
        padded(input, offset.to("meta"), weight)
    with pytest.raises(TypeError, match="input must have a floating-point dtype"):
        padded(input.long(), offset, weight)


def test_one_output_pixel_and_a_broadcast_gradient():
    weight = torch.ones(1, 2, 3, 3, requires_grad=True)
    deform_conv2d(torch.ones(1, 2, 3, 3), torch.zeros(1, 18, 1, 1), weight, stride=np.int64(1)).sum().backward()
    assert torch.equal(weight.grad, torch.ones_like(weight))


@each_kind
def test_empty_batch(groups):
    result, _, _, *parameters = result_and_gradients(padded, *layer(groups, 0))
    assert result.shape == (0, 4, 6, 7)
    assert [(tuple(grad.shape), grad.any().item()) for grad in parameters] == [
        ((4, 4 // groups, 3, 3), False),
        ((4,), False),
    ]


@each_kind
def test_expanded_tensors_and_gradients(groups):
    small = [torch.randn(shape) for shape in ((1, 4, 1, 7), (2, 1, 6, 1), (1, 4 // groups, 3, 1), (1,), (1, 1, 1, 1))]
    shapes = [x.shape for x in layer(groups)] + [(2, 9, 6, 7)]
    results = []
    for prepare in (lambda x: x, torch.Tensor.contiguous):
        tensors = [prepare(x.expand(shape)).requires_grad_() for x, shape in zip(small, shapes, strict=True)]
        result = padded(*tensors)
        results.append([result, *torch.autograd.grad(result, tensors, prepare(torch.ones(()).expand_as(result)))])
    assert_all_close(*results)


@each_kind
@pytest.mark.parametrize(("n", "size"), [(37, (3, 4)), (3, (1, 301)), (3, (301, 1)), (2, (1, 1))])
def test_a_batch_equals_its_images(groups, n, size):
    input, offset, weight, bias = layer(groups, n, size=size)
    alone = [padded(input[i : i + 1], offset[i : i + 1], weight, bias) for i in range(n)]
    assert_all_close([padded(input, offset, weight, bias)], [torch.cat(alone)])


@each_kind
def test_addresses_past_2_to_the_31(groups):
    """The two images lie 2³¹ elements apart in memory that is reserved, but touched only there."""
    tensors = layer(groups)
    memory, far = torch.empty(2**31 + 2**13), []
    for start, x in ((0, tensors[0]), (2**12, tensors[1])):
        far.append(memory.as_strided(x.shape, (2**31, *x.stride()[1:]), start).copy_(x.detach()))
    far = [x.detach().requires_grad_() for x in far]
    assert_all_close(result_and_gradients(padded, *far, *tensors[2:]), result_and_gradients(padded, *tensors))


@pytest.mark.parametrize("groups", [1, 64])
def test_gradients_repeat_bit_for_bit_when_every_tap_hits_one_point(instruction_set, groups):
    tensors = layer(groups, 1, 64, (24, 24))
    taps = torch.cartesian_prod(torch.arange(3), torch.arange(3)) - 1
    pixels = torch.stack(torch.meshgrid(torch.arange(24), torch.arange(24), indexing="ij"))
    tensors[1].data.copy_((7.3 - taps[:, :, None, None] - pixels).flatten(0, 1))
    first, *others = (result_and_gradients(padded, *tensors) for _ in range(4))
    assert first[1].count_nonzero() == 4 * 64
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


PEAK_MEMORY = """
import re, torch, steelblocks
def kib(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def run(size):
    shapes = (1, 64, size, size), (1, 98, size, size), (64, 1, 7, 7)
    tensors = [torch.randn(shape).requires_grad_() for shape in shapes]
    grad, before = torch.randn(1, 64, size, size), kib("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    result = steelblocks.deform_conv2d(*tensors, padding=3)
    results = [result, *torch.autograd.grad(result, tensors, grad)]
    return ((kib("VmHWM") - before) * 1024 - sum(x.nbytes for x in results)) / grad.nbytes
torch.set_num_threads(2)
run(8)
print(run(80))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_depthwise_scratch_is_under_twice_the_input():
    assert float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY])) < 2
