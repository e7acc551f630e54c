"""A deployed detector's recorded program gives what its layers would, and steps aside when it could not."""

import copy
import functools
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from steelblocks import create_model, deploy, use_backend
from steelblocks.cpu import program
from steelblocks.ops.conv import conv2d
from tests.weights import as_if_trained


@functools.cache
def original(name):
    return as_if_trained(create_model(name, 3), torch.rand(2, 3, 64, 64))


def images(n=1, height=32, width=64):
    return torch.rand(n, 3, height, width)


@torch.no_grad()
def recorded(name="yolo11n"):
    model = deploy(original(name))
    for _ in range(2):
        model(images())
    return model


@torch.no_grad()
def is_replayed(model, x):
    """Also holds the result to that of the layers."""
    with mock.patch.object(program.Program, "__call__", autospec=True, side_effect=program.Program.__call__) as replay:
        result = model(x)
    with mock.patch.object(model, "replay", None):
        torch.testing.assert_close(result, model(x), rtol=0, atol=0)
    return replay.called


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
def test_replays_other_inputs_and_new_weights_bit_for_bit(name):
    with torch.inference_mode():
        model = recorded(name)
    first = images()
    with torch.no_grad():
        kept = model(first)
        before = kept.clone()
    assert is_replayed(model, images().contiguous(memory_format=torch.channels_last))
    with torch.inference_mode():
        for weight in model.parameters():
            weight.mul_(1.01)
    assert is_replayed(model, first)
    assert torch.equal(kept, before)


class Foreign(nn.Module):
    def forward(self, x):
        return x


CHANGES = {
    "hook": lambda model: model.model[2].cv2.register_forward_hook(lambda module, args, result: 2 * result),
    "attribute": lambda model: setattr(model.model[1], "activation", "gelu"),
    "forward": lambda model: setattr(model.model[2].m[0], "forward", lambda x: x),
    "child": lambda model: model.model[2].m.__setitem__(0, nn.Identity().eval()),
    "foreign": lambda model: model.model[2].m.__setitem__(0, Foreign().eval()),
    "parameter": lambda model: setattr(model.model[1], "bias", nn.Parameter(torch.randn(32), requires_grad=False)),
    "storage": lambda model: setattr(model.model[1].bias, "data", torch.randn(32)),
    "training": lambda model: model.train(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_follows_a_change_to_the_layers(change):
    model = recorded()
    CHANGES[change](model)
    recordable = change not in ("hook", "forward", "foreign", "training")
    assert [is_replayed(model, images()) for _ in range(5)] == [False] * 4 + [recordable]


def test_steps_aside_for_other_kinds_of_call():
    model = recorded()
    assert not any(is_replayed(model, x) for x in (images(2), images(1, 64, 32)))
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None)
    for context in (hook, use_backend("reference"), torch.autocast("cpu")):
        with context:
            assert not is_replayed(model, images())
    assert model(images().requires_grad_()).grad_fn is not None
    assert is_replayed(model, images())


def test_threads_share_a_model():
    model, inputs, results = recorded(), [images() for _ in range(8)], {}
    run = torch.no_grad()(model)
    threads = [threading.Thread(target=lambda x=x: results.update({x: run(x)})) for x in inputs]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    for x in inputs:
        torch.testing.assert_close(results[x], run(x))


def test_copies_start_afresh_and_the_buffers_go_with_the_model():
    model = recorded()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [is_replayed(twin, images()) for _ in range(3)] == [False, False, True]
    buffers = weakref.ref(model.replay._program)
    del model
    assert buffers() is None


def test_records_torch_s_operators_among_the_kernels():
    weight = torch.randn(4, 3, 3, 3)

    def function(x):
        low, high = conv2d(x, weight * torch.tensor(2.0)).chunk(2, 1)
        values, places = (low.mul_(3) + high).max(1)
        return values + places

    _, replay = program.record(function, images())
    x = images()
    assert torch.equal(replay(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item(),
        lambda x: x[x > 0.5],
        lambda x: x.clone().unsqueeze_(0),
        lambda x: x.repeat(20, 1, 1, 1),
    ],
    ids=["value", "shape", "view", "large"],
)
def test_refuses_what_it_cannot_repeat(function):
    x = images()
    result, replay = program.record(function, x)
    assert replay is None
    assert torch.equal(result, function(x))
