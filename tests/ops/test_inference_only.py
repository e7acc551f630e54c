"""The CPU kernels that have no backward pass."""

import math

import pytest
import torch

from steelblocks.cpu.tensors import pixel_map
from steelblocks.ops import decode, head_attention, joined_conv, max_pool, pool_pyramid
from tests.calls import Calls
from tests.maps import LAYOUTS, assert_all_close, feature_map, widened


def kernel_and_reference(operation, *tensors, **options):
    with Calls() as calls:
        actual = operation(*tensors, **options)
    assert [(operator, args[1]) for operator, args, _ in calls.ours] == [(operation.forward_op, "cpu")]
    return actual, operation.reference(*widened(*tensors), **options)


def equals_reference(operation, *tensors, **options):
    assert_all_close(*kernel_and_reference(operation, *tensors, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_joined_conv(instruction_set, layout):
    parts = [
        feature_map(2, c, 30 // s, 18 // s, layout=layout, grad=False) for c, s in ((19, 2), (32, 1), (5, 3), (1, 1))
    ]
    weight, bias = torch.randn(37, 57, 1, 1), torch.randn(37)
    equals_reference(joined_conv.operation, *parts, weight, bias, scales=[2, 1, 3, 1], activation="silu")


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (21, 16)])
def test_pool_pyramid(instruction_set, size):
    x = feature_map(2, 21, *size, layout="sliced", grad=False)
    x[1, 3, 0, 0], x[0, 2] = math.nan, -math.inf
    actual, expected = kernel_and_reference(pool_pyramid.operation, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decode(instruction_set, dtype):
    maps = [
        feature_map(2, c, *size, dtype=dtype, spread=30, grad=False) for c in (64, 19) for size in ((9, 11), (1, 1))
    ]
    equals_reference(decode.operation, *maps, strides=[8, 16])


@pytest.mark.parametrize("size", [(1, 1), (5, 7), (13, 11)])
def test_head_attention(instruction_set, size):
    equals_reference(head_attention.operation, feature_map(2, 256, *size, layout="sliced", spread=2, grad=False))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [((3, 3), (2, 2), (1, 1)), ((5, 2), (1, 3), (2, 0)), ((2, 2), (2, 2), (1, 1))]
)
def test_max_pool(instruction_set, size, stride, padding, ceil_mode):
    x = feature_map(2, 21, 9, 10, layout="sliced", grad=False)
    x[0, 3, 4, 4], x[1, :, :3] = torch.nan, -torch.inf
    options = {"size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    assert max_pool.operation.backend(x, **options) == "cpu"
    actual, expected = max_pool.operation(x, **options), max_pool.reference(x, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("width", [1, 5, 16, 37])
def test_an_images_planes_become_pixels(instruction_set, width):
    x = torch.randn(2, 3, 7, width)
    assert torch.equal(pixel_map(x), x)
    assert pixel_map(x).is_contiguous(memory_format=torch.channels_last)
