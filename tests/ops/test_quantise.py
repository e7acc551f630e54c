import pytest
import torch

from steelblocks.ops.quantise import integer_weights


@pytest.mark.parametrize("shape", [(16, 64, 3, 3), (16, 256, 1, 1), (16, 1, 5, 5), (16, 1, 1, 1)])
def test_rounding_errors_cancel_in_each_filter(shape):
    weight = torch.randn(shape)
    weight[0] = 0
    codes, scale = integer_weights(weight, 64)
    error = codes - weight / scale[:, None, None, None]
    assert torch.equal(codes, codes.round())
    assert codes.abs().max() == 64
    assert error.abs().max() < 1
    assert error.square().mean().sqrt() < 0.32  # plain rounding gives 0.29
    assert error.sum((1, 2, 3)).abs().max() <= 0.501
