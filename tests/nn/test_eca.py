import dataclasses

import pytest
import torch
from torch import nn

from steelblocks import ECA, use_backend
from steelblocks.ops.eca import operation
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
    for size in (0, -3, 4, 3.0, True):
        with pytest.raises(ValueError, match="positive odd integer"):
            ECA(8, size)


@pytest.mark.parametrize(("channels", "size"), [(64, 1), (64, 9), (70, 33), (4, 11)])
def test_a_given_kernel_size(instruction_set, channels, size):
    block, x = ECA(channels, size), feature_map(2, channels, 5, 7, mean=0.5)
    assert block.conv.weight.shape == (1, 1, size)
    assert operation.backend(x, block.read_weight()) == "cpu"
    expected = result_and_gradients(plain.from_block(block).double(), *widened(x))
    assert_all_close(result_and_gradients(block, x), expected, 3e-5)


def timm_hosts(timm, layer):
    """Each passes other keywords to its attention layer."""
    models = timm.models
    nfnet = dataclasses.replace(models.nfnet.model_cfgs["test_nfnet"], attn_layer=layer)
    return nn.Sequential(
        timm.create_model("resnet10t", block_args={"attn_layer": layer}, num_classes=0, global_pool=""),
        models.cspnet.DarkBlock(512, 512, attn_layer=layer),
        nn.Conv2d(512, 3, 1),
        nn.Upsample(32),
        models.nfnet.NormFreeNet(nfnet, num_classes=3),
    )


def test_it_is_timms_attention_layer_with_the_same_weights():
    timm = pytest.importorskip("timm")
    ours, theirs, x = timm_hosts(timm, ECA), timm_hosts(timm, timm.layers.EcaModule), torch.randn(2, 3, 64, 64)
    for parameter in theirs.parameters():
        if not parameter.any():  # which would hide a residual branch
            nn.init.normal_(parameter, 0, 0.1)
    ours.load_state_dict(theirs.state_dict())
    assert all(any(isinstance(layer, ECA) for layer in ours[index].modules()) for index in (0, 1, 4))
    assert_all_close([ours.eval()(x)], [theirs.eval()(x)])
