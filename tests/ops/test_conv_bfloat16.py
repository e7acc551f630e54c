"""The convolution's three passes in bf16, against fp64 on the same rounded operands."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from steelblocks import backends
from steelblocks.cpu.conv import has_bfloat16
from steelblocks.models.blocks import C2PSA, SPPF, C3k2
from steelblocks.nn.conv import ConvBnAct
from steelblocks.ops import conv
from steelblocks.ops.conv import conv2d
from steelblocks.ops.window import output_shape
from tests.calls import record_algorithms
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened

ROUNDING = 2**-8 + 1e-5  # of a sum that was held in fp32


def rounded(x):
    return x.detach().bfloat16().float().requires_grad_(x.requires_grad)


def equals_fp64(input, weight, bias, **window):
    with backends.recording() as served:
        actual = result_and_gradients(partial(conv2d, **window), input, weight, bias)
    assert served["conv"] == {"cpu" if has_bfloat16() else "reference"}
    assert [x.dtype for x in actual[:3]] == [torch.bfloat16, torch.bfloat16, weight.dtype]
    if has_bfloat16():
        expected = result_and_gradients(partial(F.conv2d, **window), *widened(input, weight, bias))
        assert_all_close(actual, expected, ROUNDING)
        if weight.dtype is torch.float32:
            assert_all_close(actual[2:3], expected[2:3])


def test_random_windows(instruction_set):
    r = random.Random(0)
    for _ in range(80 if has_bfloat16() else 4):
        channels = r.choice([1, 3, 8, 21, 70, 100])
        groups, outputs = (channels, channels) if r.random() < 0.3 else (1, r.choice([1, 4, 20, 48, 83, 128]))
        kernel, stride, padding, dilation = (
            (r.randint(a, b), r.randint(a, b)) for a, b in ((1, 4), (1, 3), (0, 4), (1, 2))
        )
        shape = r.randint(1, 4), channels, r.randint(7, 12), r.randint(7, 20)
        input = feature_map(*shape, dtype=torch.bfloat16, layout=r.choice(LAYOUTS))
        weight = rounded(feature_map(outputs, channels // groups, *kernel, layout=r.choice(LAYOUTS)))
        weight = weight.bfloat16() if r.random() < 0.3 else weight
        bias = rounded(torch.randn(outputs, requires_grad=True)).to(weight.dtype) if r.random() < 0.5 else None
        equals_fp64(input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "groups"),
    [
        ((5, 3, 64, 64), 16, 3, 2, 1),
        ((3, 48, 30, 27), 80, 3, 1, 1),
        ((3, 32, 41, 40), 144, 3, 2, 1),
        ((7, 256, 14, 14), 96, 1, 1, 1),
        ((2, 128, 1, 1), 192, 3, 1, 1),
        ((3, 40, 61, 59), 40, 3, 1, 40),
    ],
)
def test_maps_that_take_several_bands_and_threads(instruction_set, shape, outputs, kernel, stride, groups):
    input = feature_map(*shape, dtype=torch.bfloat16)
    weight = rounded(feature_map(outputs, shape[1] // groups, kernel, kernel, layout="contiguous"))
    equals_fp64(input, weight, None, stride=(stride,) * 2, padding=(kernel // 2,) * 2, groups=groups)


needs_bfloat16 = pytest.mark.skipif(not has_bfloat16(), reason="this processor has no AVX-512 BF16")


@needs_bfloat16
def test_autocast_rounds_the_input_and_the_weight_to_the_nearest():
    input, weight = feature_map(2, 6, 9, 9), feature_map(20, 6, 3, 3)
    with torch.autocast("cpu"), backends.recording() as served:
        actual = result_and_gradients(conv2d, input, weight)
    assert served["conv"] == {"cpu"}
    expected = result_and_gradients(conv2d, rounded(input).bfloat16(), rounded(weight))
    assert_all_close(actual, expected, 0)


@needs_bfloat16
@pytest.mark.parametrize(("bad", "forward"), [(1.0, "winograd"), (1e6, "direct")])
def test_wide_layers_take_winograds_products_unless_an_outlier_would_blur(monkeypatch, bad, forward):
    kept = record_algorithms(monkeypatch)
    input = feature_map(5, 66, 27, 28, dtype=torch.bfloat16, layout="sliced")
    input.data[1, 2, 9, 9] = bad
    equals_fp64(input, rounded(feature_map(70, 66, 3, 3)), rounded(torch.randn(70, requires_grad=True)), padding=(1, 1))
    assert kept == [forward, "winograd", "winograd"]


@needs_bfloat16
def test_a_slice_that_starts_inside_a_word():
    input = feature_map(2, 10, 6, 6, dtype=torch.bfloat16)[:, 1:9]
    equals_fp64(input, rounded(feature_map(4, 8, 1, 1)), None)


@needs_bfloat16
@pytest.mark.parametrize(("groups", "inner", "outer"), [(1, 3, 20), (1, 1, 8), (21, 1, 1), (6, 4, 4), (3, 24, 20)])
@torch.no_grad()
def test_packed_weights_groups_and_the_epilogue(groups, inner, outer):
    options = {"window": (1, 1, 1, 1, 1, 1), "groups": groups, "activation": "relu"}
    input, weight = feature_map(2, groups * inner, 7, 9), torch.randn(groups * outer, inner, 3, 3)
    skip = feature_map(*output_shape(input.shape, weight.shape, options["window"]))
    input, weight, bias, skip = (x.bfloat16() for x in (input, weight, torch.randn(len(weight)), skip))
    expected = conv.reference(*widened(input, weight, bias, skip), **options)
    assert conv.operation.backend(input, weight, bias, skip, **options) == "cpu"
    for filters in (weight, backends.kernels_of("cpu", "conv").pack(weight, input.shape[1])):
        assert_all_close(conv.operation.launch((input, filters, bias, skip), "cpu", options), expected, ROUNDING)


def test_a_second_derivative_after_autocast():
    input, weight = feature_map(2, 4, 6, 6), feature_map(8, 4, 3, 3)
    answers = []
    for function in (conv2d, F.conv2d):
        with torch.autocast("cpu"):
            result = function(input, weight)
        (grad,) = torch.autograd.grad(result.float().sum(), input, create_graph=True)
        answers.append(torch.autograd.grad(grad.square().sum(), weight))
    assert_all_close(*answers, 2 * ROUNDING)


@needs_bfloat16
@pytest.mark.parametrize(
    "make",
    [
        partial(ConvBnAct, 128, 64, 3, 2),
        partial(C3k2, 128, 64, deep=True, repconv=True),
        partial(SPPF, 128, 128),
        partial(C2PSA, 128),
    ],
    ids=["ConvBnAct", "C3k2", "SPPF", "C2PSA"],
)
def test_a_block_under_autocast_is_as_close_to_fp32_as_with_torchs_kernels(make):
    block, input = make(), feature_map(4, 128, 10, 10)
    exact = result_and_gradients(copy.deepcopy(block), input)

    def errors(backend):
        with backends.use_backend(backend), backends.recording() as served, torch.autocast("cpu"):
            found = result_and_gradients(copy.deepcopy(block), input)
        assert served["conv"] == {backend}
        gaps = [(a.float() - e).flatten() for a, e in zip(found, exact, strict=True)]
        return torch.stack([gaps[0].norm(), gaps[1].norm(), torch.cat(gaps[2:]).norm()])

    assert (errors("cpu") <= 1.1 * errors("reference")).all()
