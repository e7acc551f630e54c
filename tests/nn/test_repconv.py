"""RepConv and ConvBnAct, and through them the norm_act kernels and the handling of BatchNorm modules."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from steelblocks import ConvBnAct, RepConv, deploy
from steelblocks.nn.norms import normalise
from steelblocks.ops.activation import ACTIVATIONS
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened
from tests.plain import repconv as plain
from tests.weights import as_if_trained


def trained(*args, **kwargs):
    return as_if_trained(RepConv(*args, **kwargs), torch.randn(4, args[0], 8, 8) + 0.5)


def equals_plain(block, x, tolerance=2e-5):
    oracle = plain.from_block(block).double()
    for mine, theirs in zip(block.modules(), oracle.modules(), strict=True):
        theirs.training = mine.training
    assert_all_close(result_and_gradients(block, x), result_and_gradients(oracle, *widened(x)), tolerance)
    assert_all_close(list(block.buffers()), list(oracle.buffers()), tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((3, 20, 9, 7), (20,)),
        ((4, 16, 40, 40), (8,)),
        ((2, 16, 33, 20), (16,)),
        ((2, 4, 6, 6), (4,)),
        ((2, 3, 6, 6), (3,)),
        ((3, 4, 5, 3), (4,)),
        ((2, 6, 9, 8), (70, 2, 2, 2)),
    ],
)
def test_equals_plain(instruction_set, shape, arguments, training):
    for layout in LAYOUTS:
        equals_plain(trained(shape[1], *arguments).train(training), feature_map(*shape, layout=layout))


@pytest.mark.parametrize(
    "change",
    [
        lambda norm: setattr(norm, "eps", 0.3),
        lambda norm: setattr(norm, "momentum", 0.5),
        lambda norm: setattr(norm, "momentum", None),
        lambda norm: setattr(norm, "track_running_stats", False),
        lambda norm: norm.eval(),
        lambda norm: norm.eval().requires_grad_(False),
        lambda norm: norm.register_forward_hook(lambda module, args, result: 2 * result),
    ],
    ids=["eps", "momentum", "cumulative", "untracked", "evaluating", "frozen", "hooked"],
)
def test_honours_a_changed_batchnorm(change):
    block = trained(8, 8).train()
    change(block.point.bn)
    equals_plain(block, feature_map(2, 8, 5, 6))


def test_calls_a_sync_batchnorm(monkeypatch):
    block, x, called = trained(8, 8), feature_map(2, 8, 5, 6), []
    expected, forward = block(x), nn.SyncBatchNorm.forward
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda norm, x: called.append(norm) or forward(norm, x))
    assert_all_close([nn.SyncBatchNorm.convert_sync_batchnorm(block)(x)], [expected])
    assert len(called) == 3


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float32, 1e-5), (torch.float16, 2**-10), (torch.bfloat16, 2**-7)]
)
def test_every_activation_and_dtype_with_a_skip(instruction_set, activation, dtype, rounding):
    def run(norm, *tensors):
        return result_and_gradients(lambda x, skip: normalise([x], [norm], activation, skip), *tensors)

    tensors = [feature_map(2, 21, 9, 11, dtype=dtype, layout=layout) for layout in ("channels_last", "sliced")]
    actual = run(nn.BatchNorm2d(21), *tensors)
    assert {x.dtype for x in actual} == {dtype}
    assert_all_close(actual, run(nn.BatchNorm2d(21).double(), *widened(*tensors)), rounding)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_read_and_rounded_as_torch_does(instruction_set, dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(1, 1, 256, 256)
    norm = nn.BatchNorm2d(1, eps=0).eval()
    for scale in (1.0, 0.375, 1.5):
        norm.weight.data.fill_(scale)
        expected = (every_value.float() * scale).to(dtype)
        torch.testing.assert_close(normalise([every_value], [norm]), expected, rtol=0, atol=0, equal_nan=True)


def test_statistics_of_a_large_mean(instruction_set):
    x, errors = feature_map(8, 24, 40, 40, mean=100, spread=0.1, grad=False), []
    variance, mean = torch.var_mean(x.double(), (0, 2, 3))
    for run in (lambda norm: normalise([x], [norm]), lambda norm: norm(x.contiguous())):
        run(norm := nn.BatchNorm2d(24, momentum=1.0))
        errors.append(torch.stack([norm.running_mean / mean, norm.running_var / variance]).sub(1).abs().max())
    assert errors[0] <= max(errors[1], 3e-7)


@pytest.mark.parametrize("momentum", [0.1, 0.9])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
def test_a_norm_in_half_precision(instruction_set, dtype, rounding, momentum):
    norm, x = nn.BatchNorm2d(21, momentum=momentum).to(dtype), feature_map(2, 21, 3, 4, dtype=dtype, mean=1)
    norm.weight.data = torch.randn(21, 2, dtype=dtype)[:, 0]
    oracle, version = copy.deepcopy(norm).double(), norm.running_var._version
    for training in (True, False):
        actual = normalise([x], [norm.train(training)])
        expected = oracle.train(training)(x.double())
        assert_all_close([actual, *norm.buffers()], [expected, *oracle.buffers()], 2 * rounding)
    assert norm.running_var._version > version


def test_one_value_per_channel_is_refused_in_training():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ConvBnAct(2, 2)(torch.ones(1, 2, 1, 1))


def test_autocast():
    block, x = trained(8, 8).train(), feature_map(2, 8, 9, 9)
    expected = result_and_gradients(block, x)
    with torch.autocast("cpu", torch.bfloat16):
        actual = result_and_gradients(block, x)
    assert {t.dtype for t in actual} == {torch.float32}
    assert_all_close(actual, expected, 0.03)


def test_autocast_does_not_round_the_identity_branch():
    block, x = RepConv(8, 8), feature_map(4, 8, 9, 9, mean=100, spread=0.1)
    block.identity.momentum = 1.0
    with torch.autocast("cpu", torch.bfloat16):
        block(x)
    assert_all_close([block.identity.running_var], [x.double().var((0, 2, 3))])


def test_a_training_call_between_an_evaluation_and_its_backward():
    block, x = trained(4, 4), feature_map(2, 4, 5, 5)
    expected, result = torch.autograd.grad(block(x).sum(), x), block(x)
    block.train()(x)
    assert_all_close(torch.autograd.grad(result.sum(), x), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: setattr(conv, "padding_mode", "circular"),
        lambda conv: setattr(conv, "forward", lambda x: 2 * x),
        lambda conv: conv.register_forward_hook(lambda module, args, result: -result),
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
    ],
    ids=["circular", "patched", "hooked", "pruned"],
)
def test_a_changed_convolution_is_called_and_not_merged(change):
    block, x = trained(4, 4), feature_map(2, 4, 5, 5)
    before = block(x)
    change(block.dense.conv)
    assert not torch.allclose(block(x), before)
    assert_all_close([deploy(block)(x)], [block(x)])
    with pytest.raises(ValueError, match="cannot merge"):
        block.reparameterize()


@pytest.mark.parametrize(
    ("outputs", "stride", "dilation", "groups"), [(8, 1, 1, 1), (8, 1, 3, 4), (12, 2, 2, 2), (8, 1, 1, 8)]
)
def test_merged_equals_evaluation_mode(outputs, stride, dilation, groups):
    block, x = trained(8, outputs, stride, dilation, groups), feature_map(2, 8, 7, 10)
    expected = block(x)
    block.reparameterize()
    block.reparameterize()
    assert list(block.state_dict()) == ["merged.weight", "merged.bias"]
    torch.save(block.state_dict(), file := io.BytesIO())
    fresh = RepConv(8, outputs, stride, dilation, groups)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for same in (block, fresh, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert_all_close([same(x)], [expected])


def test_merging_in_training_mode_warns_and_loading_merged_weights_does_not():
    block = RepConv(4, 4)
    with pytest.warns(UserWarning, match="training mode"):
        block.reparameterize()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        RepConv(4, 4).load_state_dict(block.state_dict())
        RepConv(4, 4).eval().reparameterize()
