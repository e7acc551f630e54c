"""What a graph cannot hold runs as it is written, and the parts round it are still planned."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from steelblocks import deploy, explain
from steelblocks.inference import layers
from tests.inference.models import Model, deployed_and_checked, lines_of, unit
from tests.maps import assert_all_close

SHAPE = 2, 8, 9, 10
GAIN, LOG = 1.0, []


def in_a_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return m.a(x) + pool.submit(torch.neg, x).result()


def swapped(m, x):
    y = m.a(x)
    y.data = x * 2
    return y + 1


def doubles_its_input(m, x):
    return m.a(x.mul_(2))


DATA_DEPENDENT = {
    "branch": (lambda m, x: m.a(x) if x[0, 0, 0, 0] > 0 else -m.a(x), "branches on values"),
    "item": (lambda m, x: m.a(x) * x.max().item(), "branches on values"),
    "mask": (lambda m, x: m.a(x)[x > 0], "takes a shape from them"),
    "tolist": (lambda m, x: m.a(x) * x.flatten().tolist()[0], "with tolist()"),
    "numpy": (lambda m, x: m.a(x) + torch.from_numpy(np.sin(np.asarray(x))), "with numpy()"),
    "literal": (lambda m, x: m.a(x) * torch.tensor([x.mean()]), "values that it has read on the host"),
    "split": (lambda m, x: m.a(x).tensor_split(x.flatten()[:2].argmax()[None] + 1, 1)[0], "takes a shape"),
    "thread": (in_a_thread, "reaches outside"),
    "data": (swapped, "without any of torch's operators"),
    "argument": (doubles_its_input, "changes an argument"),
    "passed-on": (lambda m, x: (m.a(x), x), "returns an argument"),
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_what_depends_on_the_data(name):
    function, reason = DATA_DEPENDENT[name]
    head, *parts = explain(deployed_and_checked(Model(function, a=unit()), calls=8)).splitlines()
    assert head.startswith("The model runs as written")
    assert reason in head
    assert parts == ["a is planned:", "  a.0: convolution + batch_norm"]


def counted(m, x):
    m.count += 1
    return m.a(x) + m.count


def counted_in_place(m, x):
    return m.a(x) + m.total.add_(1)


def counted_within(m, x):
    m.state.counts["calls"] += 1
    return m.a(x) + m.state.counts["calls"]


def kept(m, x):
    previous, m.total = m.total, x.mean()
    return m.a(x) + previous


@pytest.mark.parametrize(
    ("function", "extra"),
    [
        (counted, {}),
        (counted_in_place, {}),
        (counted_within, {}),
        (kept, {}),
        (lambda m, x: m.a(x) + next(m.numbers), {"numbers": itertools.count()}),
    ],
)
def test_state_moves_on_in_each_call(function, extra):
    state = SimpleNamespace(counts={"calls": 0})
    model = Model(function, a=unit(), count=0, total=torch.zeros(()), state=state, **extra)
    assert "a is planned" in explain(deployed_and_checked(model, calls=8))


def test_side_effects_happen_in_each_call(capsys):
    seen = []
    LOG.clear()
    for effect in (lambda x: seen.append(1), lambda x: LOG.append(1), lambda x: print(end="x")):
        fast = deploy(Model(lambda m, x: (m.effect(x), m.a(x))[1], a=unit(), effect=effect))
        for _ in range(7):
            fast(torch.randn(SHAPE))
    assert len(seen) == len(LOG) == len(capsys.readouterr().out) == 7


@pytest.mark.parametrize(
    "draw", [torch.rand_like, lambda x: random.random(), lambda x: np.random.rand(), lambda x: time.perf_counter() % 1]
)
def test_random_numbers_are_drawn_in_each_call(draw):
    fast, x = deploy(Model(lambda m, x: m.a(x) + draw(x), a=unit())), torch.zeros(SHAPE)
    assert len({fast(x).sum().item() for _ in range(7)}) == 7


def test_a_list_that_is_given_is_changed_in_each_call():
    def function(m, maps):
        maps[0] = m.a(maps[0])
        return maps[0] + 1

    fast = deploy(Model(function, a=unit(8, 3)))
    for _ in range(4):
        fast(maps := [torch.randn(SHAPE)])
        assert maps[0].shape[1] == 3


def test_an_opaque_result_is_made_in_each_call():
    fast, inputs = deploy(Model(lambda m, x: SimpleNamespace(value=x + 1))), torch.randn(4, 3).unbind()
    assert_all_close([result.value for result in map(fast, inputs)], [x + 1 for x in inputs])


def test_a_cache_that_is_filled_once_is_no_obstacle():
    def function(m, x):
        if m.shape != x.shape:
            m.shape, m.grid = x.shape, torch.arange(float(x.shape[3]))
        m.width = x.shape[3] * 1000
        return m.a(x) + m.grid * int(m.scale.max())

    model = Model(function, a=unit(), shape=None, scale=torch.tensor([1.0, 3.0]))
    assert lines_of(deployed_and_checked(model, train=False))


def test_hooks_run_and_the_plan_returns_without_them():
    fast, x, calls = deployed_and_checked(nn.Sequential(unit(), unit())), torch.randn(SHAPE), []
    plain = fast(x)
    fast.register_forward_hook(lambda *_: calls.append("root"))
    with fast[1][1].register_forward_hook(lambda module, args, result: -result):
        torch.testing.assert_close([fast(x) for _ in range(4)], [-plain] * 4)
        assert explain(fast).splitlines() == [
            "The model runs as written: 1.1 has a hook",
            "0 is planned:",
            "  0.0: convolution + batch_norm",
            "1 runs as written: 1 has a hook",
        ]
    assert all(torch.equal(fast(x), plain) for _ in range(3))
    assert len(lines_of(fast)) == 2
    assert len(calls) == 7


def test_a_layer_in_training_mode_drops_out():
    fast, x = deploy(nn.Sequential(unit(), nn.Dropout())), torch.randn(SHAPE)
    fast[1].train()
    assert len({fast(x).sum().item() for _ in range(5)}) == 5


def test_a_global_variable_is_followed(monkeypatch):
    fast, x = deployed_and_checked(Model(lambda m, x: m.a(x) * GAIN, a=unit())), torch.randn(SHAPE)
    before = fast(x)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_all_close([fast(x)], [3 * before])


def test_a_tensor_outside_the_model_keeps_its_gradient():
    gain = torch.ones((), requires_grad=True)
    fast = deploy(Model(lambda m, x: m.a(x) * gain, a=unit()))
    assert all(fast(torch.randn(SHAPE)).requires_grad for _ in range(3))


def test_a_wrong_rewrite_is_not_used():
    with mock.patch.object(layers, "terms_of", lambda weight, *rest: layers.Terms(1.01 * weight, *rest)):
        fast = deployed_and_checked(unit(), calls=5)
    assert "another result" in explain(fast)


def test_the_models_own_error_comes_through_and_spoils_nothing():
    fast = deploy(unit())
    for _ in range(4):
        with pytest.raises(RuntimeError, match="to have 8 channels"):
            fast(torch.randn(1, 3, 5, 5))
    for _ in range(2):
        fast(torch.randn(SHAPE))
    assert lines_of(fast) == ["convolution + batch_norm"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    x, layer = torch.randn(SHAPE), unit().eval()
    script = torch.jit.trace(layer, x)
    for model in (script, nn.Sequential(script)):
        fast = deploy(model)
        assert_all_close([fast(x), fast(x)], [layer(x)] * 2)
        assert "TorchScript" in explain(fast)
