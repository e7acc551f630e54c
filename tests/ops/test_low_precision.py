"""The bf16 and INT8 kernels give what fp64 gives on the same rounded operands."""

import random

import pytest
import torch
import torch.nn.functional as F

from steelblocks import cpu
from steelblocks.cpu import low_precision, max_pool, pool_pyramid
from steelblocks.ops import conv
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.folding import Filters
from steelblocks.ops.quantise import by_weight, encoding_for, quantised, rounded
from steelblocks.ops.window import output_shape
from tests.maps import LAYOUTS, assert_all_close, feature_map

FP32, BF16, UINT8 = torch.float32, torch.bfloat16, torch.uint8


@pytest.fixture(params=["bf16", "vnni", "pairs"])
def dtype(request, instruction_set, monkeypatch):
    dtype = BF16 if request.param == "bf16" else UINT8
    if not low_precision.has_products(dtype) or (request.param == "vnni" and not low_precision.has_vnni()):
        pytest.skip("no such products here")
    if request.param == "pairs":
        monkeypatch.setattr(low_precision, "has_vnni", lambda: False)
    return dtype


def stored(x, dtype, channels=None):
    """The map in a format, its encoding, and its values there."""
    padded = F.pad(x, (0, 0, 0, 0, 0, (channels or x.shape[1]) - x.shape[1]))
    encoding = encoding_for(torch.stack([padded.amin((0, 2, 3)), padded.amax((0, 2, 3))])) if dtype == UINT8 else None
    codes = low_precision.convert(x, None, dtype, encoding, padded.shape[1])
    return codes, encoding, values_of(codes, encoding)[:, : x.shape[1]]


def values_of(codes, encoding):
    return (
        codes.double()
        if encoding is None
        else (codes - encoding[1, :, None, None]).double() * encoding[0, :, None, None]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("channels", "padded"), [(1, 4), (2, 4), (3, 4), (4, 4), (21, 24), (48, 48)])
def test_conversion(instruction_set, channels, padded, layout):
    x = feature_map(2, channels, 5, 37, layout=layout, grad=False)
    codes, _, _ = stored(x, BF16, padded)
    assert torch.equal(codes, F.pad(x, (0, 0, 0, 0, 0, padded - channels)).to(BF16))
    codes, encoding, values = stored(x, UINT8, padded)
    assert ((values - x).abs() <= 0.501 * encoding[0, :channels, None, None]).float().mean() > 0.99
    assert not values_of(codes, encoding)[:, channels:].any()
    assert_all_close([low_precision.convert(codes, encoding, FP32, None, padded)], [values_of(codes, encoding)])


def test_codes_saturate(instruction_set):
    x = torch.tensor([-torch.inf, -1e30, -11, -10, 0.49, 0.51, 244, 246, 1e30, torch.inf, torch.nan]).view(1, 11, 1, 1)
    encoding = torch.tensor([[1.0], [10.0]]).repeat(1, 11)
    assert low_precision.convert(x, None, UINT8, encoding, 11).flatten().tolist() == [
        0,
        0,
        0,
        0,
        10,
        11,
        254,
        255,
        255,
        255,
        0,
    ]


def rounded_weight(weight, channels, dtype, encoding):
    if cpu.conv.is_depthwise(weight, channels):
        return weight.double()
    if dtype == BF16:
        return weight.to(BF16).double()
    encoding = encoding[:, :channels]
    codes, scale = quantised(Filters(weight, None), encoding, 127 if low_precision.has_vnni() else 64)
    return codes.weight.double() * scale[:, None, None, None] / by_weight(encoding[0], weight)


def assert_right_in_each_format(convolve, expected):
    assert_all_close([convolve(FP32, None)], [expected], 2e-5)
    torch.testing.assert_close(convolve(BF16, None).double(), expected, rtol=4.2e-3, atol=2e-5 * expected.abs().max())
    encoding = stored(expected.float(), UINT8)[1]
    error = (values_of(convolve(UINT8, encoding), encoding) - rounded(expected, encoding)).abs()
    assert (error <= 1.001 * encoding[0, :, None, None]).all()
    assert (error > 0.5 * encoding[0, :, None, None]).float().mean() < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_random_layers(dtype, seed):
    r = random.Random(seed)
    for _ in range(12):
        groups, inner, outer = r.choice(
            [(1, 3, 16), (1, 1, 5), (1, 40, 70), (1, 132, 130), (20, 1, 1), (6, 4, 4), (3, 24, 20)]
        )
        size, stride, side, dilation = (
            r.choice([1, 3, 3, 5]),
            r.choice([1, 1, 2]),
            r.choice([2, 7, 19]),
            r.choice([1, 2]),
        )
        channels, padding = groups * inner, size // 2 * dilation
        options = {
            "window": (stride, stride, padding, padding, dilation, dilation),
            "activation": r.choice([*ACTIVATIONS]),
        }
        options["skip_first"] = r.random() < 0.5
        x = (
            feature_map(2, channels, side, side + 8, layout=r.choice(LAYOUTS), grad=False) * torch.rand(channels, 1, 1)
            + 0.3
        )
        weight, bias = torch.randn(groups * outer, inner, size, size) / size / inner**0.5, torch.randn(groups * outer)
        shape = output_shape(x.shape, weight.shape, options["window"])
        codes, encoding, values = stored(x, dtype, channels + -channels % 4)
        skip, skip_encoding, skip_values = r.choice(
            [(None,) * 3, stored(torch.randn(shape), r.choice([FP32, BF16, UINT8]))]
        )
        layer = low_precision.prepare(Filters(weight, bias), channels, dtype, encoding)
        exact = rounded_weight(weight, channels, dtype, encoding), bias.double(), skip_values

        def convolve(
            result_dtype,
            result_encoding,
            given=([codes], layer, skip),
            known=(encoding, skip_encoding),
            shape=shape,
            options=options,
        ):
            return low_precision.convolve(*given, (*known, result_encoding), shape=shape, dtype=result_dtype, **options)

        assert_right_in_each_format(convolve, conv.reference(values, *exact, groups=groups, **options)[0])


@pytest.mark.parametrize(
    ("shape", "filters", "padding"),
    [((1, 32, 8, 8), 32, 1), ((3, 38, 21, 27), 70, 1), ((2, 132, 5, 40), 130, 0), ((1, 64, 1, 131), 37, 2)],
)
def test_winograd_in_bfloat16(instruction_set, shape, filters, padding):
    """Small integers survive its transforms, so that it is exact but for the result's own rounding."""
    if not low_precision.has_products(BF16):
        pytest.skip("no such products here")
    x, weight = torch.randint(-8, 9, shape).float(), torch.randint(-3, 4, (filters, shape[1], 3, 3)) / 128
    options = {"window": (1, 1, padding, padding, 1, 1), "activation": "silu", "skip_first": padding == 1}
    bias, result_shape = torch.randn(filters), output_shape(shape, weight.shape, options["window"])
    skip, _, skip_values = stored(torch.randn(result_shape), BF16)
    layer = low_precision.prepare(Filters(weight, bias), shape[1], BF16, None, winograd=True)
    codes = stored(x, BF16, shape[1] + -shape[1] % 4)[0]

    def convolve(result_dtype, encoding):
        formats = {"shape": result_shape, "dtype": result_dtype}
        return low_precision.convolve([codes], layer, skip, (None, None, encoding), **formats, **options)

    expected = conv.reference(x.double(), weight.double(), bias.double(), skip_values, groups=1, **options)[0]
    assert_right_in_each_format(convolve, expected)
    codes[0, 0, 0, 3] = torch.nan
    reach = F.max_pool2d(F.pad(codes[:, :1].isnan().float(), (padding,) * 4), 3, 1).bool()
    assert torch.equal(convolve(FP32, None).isnan(), reach.expand(result_shape))


def test_joined_parts_each_keep_their_own_encoding(dtype):
    maps = [stored(torch.randn(2, c, 12 // s, 18 // s) * s + 1, dtype) for c, s in ((20, 2), (32, 1), (4, 3))]
    encoding = torch.cat([encoding for _, encoding, _ in maps], 1) if dtype == UINT8 else None
    weight = torch.randn(37, 56, 1, 1) / 8
    layer = low_precision.prepare(Filters(weight, None), 56, dtype, encoding)
    joined = torch.cat([F.interpolate(values, (12, 18)) for _, _, values in maps], 1)
    expected = F.silu(F.conv2d(joined, rounded_weight(weight, 56, dtype, encoding)))

    def convolve(result_dtype, result_encoding):
        options = {
            "shape": expected.shape,
            "dtype": result_dtype,
            "window": None,
            "activation": "silu",
            "skip_first": False,
        }
        return low_precision.convolve(
            [codes for codes, _, _ in maps], layer, None, (encoding, None, result_encoding), **options
        )

    assert_right_in_each_format(convolve, expected)


@pytest.mark.parametrize("dtype", [UINT8])
def test_the_largest_products_do_not_saturate(instruction_set, monkeypatch, dtype):
    if not low_precision.has_products(dtype):
        pytest.skip("no such products here")
    monkeypatch.setattr(low_precision, "has_vnni", lambda: False)
    codes, encoding, _ = stored(torch.ones(1, 64, 2, 2), dtype)
    weight = torch.tensor([1.0, -1.0]).view(2, 1, 1, 1).repeat(1, 64, 1, 1)
    options = {"shape": (1, 2, 2, 2), "dtype": FP32, "window": None, "activation": "none", "skip_first": False}
    result = low_precision.convolve(
        [codes], low_precision.prepare(Filters(weight, None), 64, dtype, encoding), None, [None] * 3, **options
    )
    assert codes.min() == 255
    assert_all_close([result], [F.conv2d(torch.ones(1, 64, 2, 2), weight)])


@pytest.mark.parametrize("dtype", [BF16, UINT8])
def test_pools_keep_the_format(instruction_set, dtype):
    codes = stored(torch.randn(2, 40, 9, 7), dtype)[0][:, 4:25]
    pooled = max_pool.forward(codes, size=(3, 3), stride=(2, 2), padding=(1, 1), ceil_mode=False)[0]
    assert torch.equal(pooled, F.max_pool2d(codes.float(), 3, 2, 1).to(dtype))
    assert torch.equal(pool_pyramid.forward(codes)[0][:, -21:], F.max_pool2d(codes.float(), 13, 1, 6).to(dtype))
