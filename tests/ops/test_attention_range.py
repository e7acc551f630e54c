"""The CPU's attention is as exact as plain fp32, however large its finite input."""

import pytest
import torch

from steelblocks import LWGA, use_backend
from steelblocks.ops.lwga.attention import attention, operation
from tests.maps import feature_map, result_and_gradients, widened


def errors(qkv, exact, backend):
    """Of the result, and of the gradients of the queries, the keys and the values."""
    with use_backend(backend):
        assert operation.backend(qkv) == backend
        result, grad = result_and_gradients(attention, qkv)
    return torch.stack([(a - e).abs().max() for a, e in zip([result, *grad.chunk(3, 1)], exact, strict=True)])


@pytest.mark.parametrize(
    ("mean", "queries", "keys", "values"),
    [
        *((0, spread, spread, spread) for spread in (1, 2, 3, 10, 100, 65535, 1e9, 1e18)),
        (10, 0.1, 0.1, 1),
        (30000, 10000, 10000, 10000),
        (0, 1e-20, 1e20, 1),
        (0, 1e-30, 1e-30, 1e-20),
    ],
)
def test_both_passes(instruction_set, mean, queries, keys, values):
    spreads = torch.tensor([queries, keys, values]).repeat_interleave(8)[:, None, None]
    qkv = (feature_map(2, 24, 7, 9, grad=False) * spreads + mean).requires_grad_()
    result, grad = result_and_gradients(attention, *widened(qkv))
    exact = [result, *grad.chunk(3, 1)]
    rounding = 1e-6 * torch.stack([tensor.abs().max() for tensor in exact])
    assert (errors(qkv, exact, "cpu") <= 4 * errors(qkv, exact, "reference") + rounding).all()


def test_the_mean_of_the_largest_values_does_not_overflow(instruction_set):
    qkv = torch.zeros(1, 12, 7, 9)
    qkv[:, 8:] = 3e38
    torch.testing.assert_close(attention(qkv), qkv[:, 8:])


@pytest.mark.parametrize("mode", ["full", "pooled"])
@pytest.mark.parametrize("training", [False, True])
def test_lwga_on_16_bit_values(mode, training):
    block, x = LWGA(32, mode).train(training), (torch.rand(4, 32, 8, 8) * 65535).round()
    with torch.no_grad():
        assert block(x).isfinite().all()
    assert all(tensor.isfinite().all() for tensor in result_and_gradients(block, x.requires_grad_()))
