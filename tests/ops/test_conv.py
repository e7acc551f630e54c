import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from steelblocks.backends import kernels_of
from steelblocks.ops import conv
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.conv import conv2d
from steelblocks.ops.window import output_shape
from tests.calls import record_algorithms
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened


@pytest.fixture
def kept(instruction_set, monkeypatch):
    return record_algorithms(monkeypatch)


def equals_torch(input, weight, bias, **window):
    options = {"window": (*window["stride"], *window["padding"], *window["dilation"]), "groups": window["groups"]}
    assert conv.operation.backend(input, weight, bias, None, activation="none", **options) == "cpu"
    expected = result_and_gradients(partial(F.conv2d, **window), *widened(input, weight, bias))
    assert_all_close(result_and_gradients(partial(conv2d, **window), input, weight, bias), expected)


def test_random_windows(instruction_set):
    r = random.Random(0)
    for _ in range(60):
        channels = r.choice([1, 3, 8, 20, 70, 100])
        groups, outputs = (channels, channels) if r.random() < 0.3 else (1, r.choice([1, 4, 20, 48, 83]))
        kernel, stride, padding, dilation = (
            (r.randint(a, b), r.randint(a, b)) for a, b in ((1, 4), (1, 3), (0, 4), (1, 2))
        )
        input = feature_map(r.randint(1, 3), channels, r.randint(7, 12), r.randint(7, 20), layout=r.choice(LAYOUTS))
        weight = feature_map(outputs, channels // groups, *kernel, layout=r.choice(LAYOUTS))
        bias = torch.randn(outputs, requires_grad=True) if r.random() < 0.5 else None
        equals_torch(input, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


@pytest.mark.parametrize(
    ("algorithm", "shape", "outputs", "kernel", "padding", "dilation", "groups"),
    [
        ("winograd", (2, 24, 23, 30), 40, 3, 1, 1, 1),
        ("winograd", (9, 13, 7, 8), 12, 3, 2, 1, 1),
        ("winograd", (1, 80, 34, 33), 70, 3, 0, 1, 1),
        ("narrow", (2, 2, 24, 24), 2, 3, 1, 1, 1),
        ("narrow", (2, 1, 24, 32), 2, 7, 3, 1, 1),
        ("direct", (1, 128, 2, 3), 192, 3, 1, 1, 1),
        ("direct", (2, 16, 5, 4), 16, 3, 18, 18, 1),
        ("direct", (4, 16, 40, 40), 32, 1, 0, 1, 1),
        ("depthwise", (3, 40, 31, 29), 40, 3, 1, 1, 40),
        ("depthwise", (2, 16, 1, 1), 16, 7, 9, 3, 16),
    ],
)
def test_each_algorithm(kept, algorithm, shape, outputs, kernel, padding, dilation, groups):
    input, weight = feature_map(*shape, layout="sliced"), feature_map(outputs, shape[1] // groups, kernel, kernel)
    equals_torch(input, weight, None, stride=(1, 1), padding=(padding,) * 2, dilation=(dilation,) * 2, groups=groups)
    assert kept == [algorithm] * 3


def test_random_narrow_outputs(instruction_set):
    r = random.Random(0)
    for _ in range(16):
        channels, outputs, width = r.choice([1, 2, 3, 8, 20]), r.choice([1, 2, 3, 4, 8]), r.choice([24, 30, 35])
        kernel, stride, dilation = ((r.randint(1, most), r.randint(1, most)) for most in (5, 2, 2))
        sides = [
            (size - 1) * s + d * (k - 1) - 1
            for size, k, s, d in zip((22, width), kernel, stride, dilation, strict=True)
        ]
        input, weight = (
            feature_map(2, channels, *sides, layout=r.choice(LAYOUTS)),
            feature_map(outputs, channels, *kernel),
        )
        bias = torch.randn(outputs, requires_grad=True)
        equals_torch(input, weight, bias, stride=stride, padding=(1, 1), dilation=dilation, groups=1)


@pytest.mark.parametrize("layout", ["sliced", "channels_last"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("algorithm", "channels", "groups", "kernel"),
    [
        ("direct", 20, 1, 1),
        ("winograd", 20, 1, 3),
        ("direct", 100, 1, 5),
        ("depthwise", 20, 20, 3),
        ("narrow", 2, 1, 5),
    ],
)
def test_epilogue(kept, activation, algorithm, channels, groups, kernel, layout):
    input, skip = (
        feature_map(3 if channels == 2 else 1, channels, 21, 22, layout=layout, grad=False) for _ in range(2)
    )
    weight, bias = torch.randn(channels, channels // groups, kernel, kernel) / channels, torch.randn(channels)
    expected = ACTIVATIONS[activation](F.conv2d(*widened(input, weight, bias), 1, kernel // 2, 1, groups)) + skip
    actual = conv2d(input, weight, bias, padding=(kernel // 2,) * 2, groups=groups, activation=activation, skip=skip)
    assert_all_close([actual], [expected])
    assert kept == [algorithm]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(instruction_set, activation):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e30, -200, 200, 1e30, math.nan])]).reshape(
        1, 1, 1, -1
    )
    actual = conv2d(x, torch.ones(1, 1, 1, 1), activation=activation)
    torch.testing.assert_close(
        actual, ACTIVATIONS[activation](x.double()).float(), rtol=1e-6, atol=1e-6, equal_nan=True
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("channels", [16, 2], ids=["winograd", "narrow"])
def test_a_bad_value_spreads_no_further_than_the_window(bad, channels):
    input, weight = feature_map(2, channels, 24, 24), feature_map(channels, channels, 3, 3)
    input.data[0, 1, 7, 8] = input.data[0, 0, 0, 0] = bad
    actual = result_and_gradients(partial(conv2d, padding=(1, 1)), input, weight)
    expected = result_and_gradients(partial(F.conv2d, padding=1), *widened(input, weight))
    assert all(torch.equal(a.isfinite(), e.isfinite()) for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize(("outlier", "algorithm"), [(30, "winograd"), (65535, "direct"), (1e12, "direct")])
def test_an_outlier_does_not_blur_its_neighbours(kept, outlier, algorithm):
    input, weight = feature_map(2, 16, 24, 24, grad=False), torch.randn(16, 16, 3, 3) / 12
    input[1] = 0  # a blank image makes no outlier of the other
    input[0, 1, 9, 10] = outlier
    error = conv2d(input, weight, padding=(1, 1)) - F.conv2d(*widened(input, weight), padding=1)
    error[0, :, 8:11, 9:12] = 0
    assert error.abs().max() < 5e-5
    assert kept == [algorithm]


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_packed_weights_groups_and_a_skip_before_the_activation(instruction_set, seed):
    r = random.Random(seed)
    for _ in range(25):
        groups, inner, outer = r.choice(
            [(1, 3, 2), (1, 40, 70), (1, 16, 130), (21, 1, 1), (6, 4, 4), (3, 24, 20), (2, 8, 5)]
        )
        size, stride, side = r.choice([1, 3, 3, 5, 7]), r.choice([1, 1, 2]), r.choice([2, 7, 24])
        options = {"window": (stride, stride, size // 2, size // 2, 1, 1), "groups": groups}
        options |= {"activation": r.choice([*ACTIVATIONS]), "skip_first": r.random() < 0.5}
        input = feature_map(2, groups * inner, side, side + 8, layout=r.choice(LAYOUTS))
        weight, bias = torch.randn(groups * outer, inner, size, size) / size, torch.randn(groups * outer)
        skip = feature_map(*output_shape(input.shape, weight.shape, options["window"]), layout=r.choice(LAYOUTS))
        expected = conv.reference(*widened(input, weight, bias, skip), **options)
        assert conv.operation.backend(input, weight, bias, skip, **options) == "cpu"
        for filters in (weight, kernels_of("cpu", "conv").pack(weight, input.shape[1])):
            assert_all_close(conv.operation.launch((input, filters, bias, skip), "cpu", options), expected, 2e-5)


@pytest.mark.parametrize(("shape", "outputs"), [((1, 96, 14, 13), 70), ((3, 130, 21, 22), 130)])
@torch.no_grad()
def test_filters_that_were_transformed_once(kept, shape, outputs):
    kernels, options = kernels_of("cpu", "conv"), {"window": (1, 1, 1, 1, 1, 1), "groups": 1, "activation": "relu"}
    input, weight, bias = (
        feature_map(*shape, layout="sliced"),
        torch.randn(outputs, shape[1], 3, 3),
        torch.randn(outputs),
    )
    skip = feature_map(shape[0], outputs, *shape[2:])
    packed = kernels.pack(weight, shape[1], kernels.transformed_size(shape, weight.shape, options["window"]))
    expected = conv.reference(*widened(input, weight, bias, skip), **options)
    assert_all_close(kernels.forward(input, packed._replace(panels=0 * packed.panels), bias, skip, **options), expected)
    input[0, 0, 5, 5] = torch.inf
    assert kernels.forward(input, packed, bias, skip, **options)[0][0, :, 7].isfinite().all()
    assert kept == ["winograd", "direct"]
