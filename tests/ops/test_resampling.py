"""The CPU's pools and upsampling in training."""

import math

import pytest
import torch

from steelblocks import backends
from steelblocks.models.blocks import Upsample
from steelblocks.ops import pool_pyramid, upsample
from tests.maps import assert_all_close, feature_map, result_and_gradients, widened

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


def both_passes(function, operation, x):
    """The gradients are eighths, so their sums are exact before they are rounded."""
    with backends.recording() as served:
        actual = result_and_gradients(function, x, layout="sliced")
    assert served == {operation.name: {"cpu"}}
    expected = result_and_gradients(lambda x: operation.reference(x)[0], *widened(x))
    torch.testing.assert_close(actual, [e.to(x.dtype) for e in expected], rtol=0, atol=0, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("size", [(1, 1), (2, 7), (21, 16)])
def test_the_pools_gradients_go_where_torchs_do_among_ties_and_nans(instruction_set, size, dtype):
    x = feature_map(2, 21, *size, dtype=dtype, layout="sliced", spread=3)
    x.data.round_()
    x.data[1, 3, 0, :2], x.data[0, 2] = math.nan, -math.inf
    both_passes(pool_pyramid.pool_pyramid, pool_pyramid.operation, x)


@DTYPES
@pytest.mark.parametrize("shape", [(1, 2, 1, 1), (3, 37, 29, 30)])
def test_upsampling(instruction_set, shape, dtype):
    both_passes(Upsample(), upsample.operation, feature_map(*shape, dtype=dtype, layout="sliced"))


def test_upsampling_follows_a_changed_mode():
    module, x = Upsample(), feature_map(1, 4, 3, 3)
    module.mode = "bilinear"
    assert_all_close([module(x)], [torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")], 0)
