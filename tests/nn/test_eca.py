import pytest
import torch

from steelblocks import ECA, use_backend
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened
from tests.plain import stem as plain


@pytest.mark.parametrize(("channels", "size"), [(1, 1), (8, 3), (64, 3), (127, 3), (128, 5), (2047, 5), (2048, 7)])
def test_kernel_size(channels, size):
    assert [parameter.numel() for parameter in ECA(channels).parameters()] == [size]


@pytest.mark.parametrize("shape", [(2, 16, 70, 61), (3, 133, 5, 7), (2, 9, 1, 1), (2, 1, 3, 9)])
def test_equals_plain(instruction_set, shape):
    block = ECA(shape[1])
    for layout, grad_layout in zip(LAYOUTS, reversed(LAYOUTS), strict=True):
        x = feature_map(*shape, layout=layout, mean=0.5)
        expected = result_and_gradients(plain.from_block(block).double(), *widened(x))
        for gradient_layout in (layout, grad_layout):
            assert_all_close(result_and_gradients(block, x, layout=gradient_layout), expected, 3e-5)


def test_the_reference_equals_plain():
    block, (x,) = ECA(130).double(), widened(feature_map(2, 130, 3, 4, mean=0.5))
    with use_backend("reference"):
        assert_all_close(result_and_gradients(block, x), result_and_gradients(plain.from_block(block), x), 1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 8e-3)])
def test_half_precision_under_autocast(dtype, tolerance):
    block, x = ECA(12), feature_map(2, 12, 30, 30, dtype=dtype, mean=0.5)
    with torch.autocast("cpu", dtype):
        actual = result_and_gradients(block, x)
    assert [tensor.dtype for tensor in actual] == [dtype, dtype, torch.float32]
    assert_all_close(actual, result_and_gradients(plain.from_block(block).double(), *widened(x)), tolerance)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous", "sliced"])
def test_bfloat16_is_rounded_once(instruction_set, layout):
    block, x = ECA(21), feature_map(2, 21, 19, 30, dtype=torch.bfloat16, layout=layout, mean=0.5)
    expected = result_and_gradients(plain.from_block(block).double(), *widened(x))
    assert_all_close(result_and_gradients(block, x), expected, 1.01 * 2**-8)


def test_an_expanded_gradient():
    block, x = ECA(8), feature_map(2, 8, 3, 5)
    grads = [torch.autograd.grad(m(x).sum(), [x, *m.parameters()]) for m in (block, plain.from_block(block))]
    assert_all_close(*grads)


def test_an_empty_batch():
    result, _, weight_grad = result_and_gradients(ECA(8), feature_map(0, 8, 3, 3))
    assert result.shape == (0, 8, 3, 3)
    assert not weight_grad.any()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="positive"):
        ECA(0)
    with pytest.raises(ValueError, match="N×C×H×W"):
        ECA(8)(torch.rand(8, 4, 4))
