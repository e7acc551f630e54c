"""Models as users write them. Each is warmed up on zeros, where a wrong plan would pass its check."""

import collections
import copy
import dataclasses
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from steelblocks import deploy, explain
from tests.inference.models import Model, lines_of, unit

SHAPE = 2, 8, 6, 10


def assert_same(model, draw=lambda: [torch.randn(SHAPE)], fast=None):
    fast, zeros = deploy(model.eval()) if fast is None else fast, list(map(torch.zeros_like, draw()))
    with torch.no_grad():
        for inputs in [zeros] * 3 + [draw() for _ in range(3)]:
            assert_close(fast(*inputs), model(*inputs), atol=2e-5, rtol=1e-4, equal_nan=True)
    return fast


def compared_in_place(m, x):
    mask = x.sin().gt_(0.5)
    return (mask + mask).float()


def resized(m, x):
    return torch.add(m.a(x), 1, out=x.new_empty(0)) * x.sin() + x.cos()


def guarded(m, x):
    try:
        return torch.linalg.cholesky(x.flatten(1) @ x.flatten(1).T)
    except RuntimeError:
        return x.new_zeros(2, 2)


def looked_up(m, x):
    try:
        return F.embedding((x * 9).long(), torch.eye(2))
    except IndexError:
        return x


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.a(x), torch.inner(x, x), torch.einsum("bchw,bdhw->bcd", x, x)


def slope(m, x):
    with torch.enable_grad():
        x = x.detach()
        x.requires_grad = True
        return torch.autograd.grad(m.a(x).sum(), x)[0]


def differenced(m, x):
    previous, m.previous = getattr(m, "previous", x), x
    return x - previous


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


FUNCTIONS = [
    compared_in_place,
    resized,
    guarded,
    looked_up,
    under_autocast,
    slope,
    differenced,
    lambda m, x: torch.func.grad(lambda y: y.sin().sum())(x),
    lambda m, x: torch.autograd.functional.vjp(torch.sin, x, torch.ones_like(x))[1],
    lambda m, x: m.a(x) / torch.tensor([1.0, 0.0] * 4).view(8, 1, 1),
    lambda m, x: torch.vmap(torch.sin)(m.a(x)),
    lambda m, x: Doubled.apply(checkpoint(m.a, x, use_reentrant=False)),
    lambda m, x: torch.view_as_complex(m.a(x).view(2, 8, 6, 5, 2)) * 1j,
    lambda m, x: (m.a(x)[:0], m.a(x).unfold(3, 3, 1), m.a(x).sum(), x > 0),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions(function):
    assert_same(Model(function, a=unit()))


def masked(m, x):
    tokens = x[:, 0]
    return m.a(tokens, src_key_padding_mask=tokens[..., 0].cumsum(1).cummax(1)[0] > 1e3)


LAYERS = {
    "transposed": lambda: nn.Sequential(nn.ConvTranspose2d(8, 4, 3, 2), nn.BatchNorm2d(4), nn.ReLU(True)),
    "1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    "3d": lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4), nn.SiLU(True)),
    "windows": lambda: nn.Sequential(
        unit(padding_mode="reflect"),
        nn.Conv2d(8, 16, (1, 3), (2, 1), (2, 0), groups=8),
        nn.MaxPool2d((3, 2), 2, 1, ceil_mode=True),
        nn.Conv2d(16, 8, 1, 2, 3, groups=2),
    ),
    "gru": lambda: Model(lambda m, x: m.a(x[0].transpose(0, 1))[0] + 1, a=nn.GRU(10, 4, bidirectional=True)),
    "linear": lambda: Model(lambda m, x: m.a(x[0, 0].T) + m.a(x[0, 0, :, 0]).expand(10, 3), a=nn.Linear(6, 3)),
    "attention": lambda: Model(masked, a=nn.TransformerEncoderLayer(10, 2, 16, batch_first=True)),
    "pruned": lambda: nn.Sequential(prune.l1_unstructured(nn.Conv2d(8, 8, 1), "weight", 0.5), unit()),
    "parametrized": lambda: parametrizations.spectral_norm(nn.Conv2d(8, 8, 1)),
    "fx": lambda: torch.fx.symbolic_trace(unit()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    model = LAYERS[name]()
    fast = assert_same(model)
    assert name == "pruned" or lines_of(fast)
    assert_same(model, fast=copy.deepcopy(fast))


def test_a_compiled_model():
    model = torch.compile(unit(), backend="eager")
    assert lines_of(assert_same(model))
    assert "0 is compiled" in explain(assert_same(nn.Sequential(model)))


def test_a_lazy_model():
    fast = deploy(nn.Sequential(nn.LazyConv2d(4, 1)))
    assert lines_of(assert_same(fast[0], fast=fast))


@pytest.mark.parametrize(
    "function", [lambda m, x: m.a(x)[1], lambda m, x: rnn.pad_packed_sequence(x)[0]], ids=["gru", "padded"]
)
def test_packed_sequences(function):
    model = Model(function, a=nn.GRU(3, 4))
    fast = deploy(model)
    for lengths in ([3, 3, 1], [3, 2, 2]):
        x = rnn.pack_padded_sequence(torch.randn(3, 3, 3), lengths)
        assert_close(fast(x), model(x))


@dataclasses.dataclass(slots=True)
class Slots:
    gain: float = 1.0


class Options(dict):
    gain = 1.0


def module_of_settings():
    module = ModuleType("settings")
    module.gain = 1.0
    return module


@pytest.mark.parametrize("make", [Slots, Options, collections.UserDict, module_of_settings, lambda: lambda: None])
def test_a_setting_in_an_odd_place(make):
    fast, x = deploy(Model(lambda m, x: x * m.settings.gain)), torch.ones(3)
    fast.settings = make()
    for gain in (1.0, 1.0, 2.0):
        fast.settings.gain = gain
        assert_close(fast(x), x * gain)


def test_a_setting_of_each_thread():
    def work(gain):
        local.gain = gain
        return fast(torch.ones(())).item()

    local = threading.local()
    fast = deploy(Model(lambda m, x: x * local.gain))
    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[torch.get_num_threads()]) as pool:
        assert [work(1), work(1), pool.submit(work, 2).result()] == [1, 1, 2]


def test_state_in_a_class_a_default_argument_and_a_new_global(monkeypatch):
    class Counter(nn.Module):
        calls = 0

        def forward(self, x):
            Counter.calls += 1
            return x + self.calls

    class Scaled(nn.Module):
        gain = 1

        def forward(self, x):
            return x * self.gain

    def with_default(m, x, calls=[]):  # noqa: B006
        calls.append(None)
        return x + len(calls)

    def with_global(m, x):
        global LATEST
        LATEST = x + 1
        return x + 1

    zero = torch.zeros(())
    for fast in map(deploy, (Counter(), Model(with_default))):
        assert [fast(zero).item() for _ in range(4)] == [1, 2, 3, 4]
    fast = deploy(Model(with_global))
    assert [(fast(zero + step), LATEST.item())[1] for step in range(3)] == [1, 2, 3]
    delattr(sys.modules[__name__], "LATEST")
    fast = deploy(Scaled())
    for Scaled.gain in (1, 1, 2):
        assert fast(zero + 1) == Scaled.gain


def test_attributes_of_tensors():
    def function(m, x):
        y = x * getattr(x, "gain", 1)
        y.name_of_map = "y"
        return y

    fast = deploy(Model(function))
    assert all(fast(torch.ones(())).name_of_map == "y" for _ in range(3))
    fast, x = deploy(Model(lambda m, x: x * x.gain)), torch.ones(())
    for x.gain in (1, 1, 2):
        assert fast(x) == x.gain


def test_arguments_in_a_defaultdict():
    fast = deploy(Model(lambda m, maps: maps["x"] + 1))
    assert all(fast(collections.defaultdict(list, x=torch.tensor(step))) == step + 1 for step in range(3))


def test_kept_activations_and_a_registry_of_classes():
    class Registered(Model):
        def __init_subclass__(cls, name):
            raise AssertionError

    layer = unit()
    assert_same(Registered(lambda m, x: m.a(x) + m.kept["x"][0], a=layer, kept={"x": [layer(torch.randn(SHAPE))]}))


def test_a_copy_of_a_model_that_runs_as_written_has_its_own_parts():
    part = parametrizations.weight_norm(nn.Conv2d(8, 8, 1))
    fast = assert_same(Model(lambda m, x: m.a(x) * x.max().item(), a=part))
    twin, x = copy.deepcopy(fast), torch.randn(SHAPE)
    twin.a.bias.add_(1)
    assert_close(twin(x), fast(x) + x.max())


def test_the_parts_of_a_part_that_is_not_called_are_planned():
    model = Model(lambda m, x: m.layers[1](m.layers[0](x)) * x.max().item(), layers=nn.Sequential(unit(), unit()))
    assert explain(assert_same(model)).count("convolution + batch_norm") == 2


def test_half_precision_with_fp32_tensors_of_the_models_own():
    model, x = Model(lambda m, x: m.a(x - torch.ones(8, 1, 1)), a=unit()).eval(), torch.randn(SHAPE)
    fast = deploy(model, half=True)
    assert_close([fast(x) for _ in range(4)], [model(x).detach()] * 4, atol=0.01, rtol=0.01)


def test_a_traced_graph_can_be_pickled():
    model = torch.fx.symbolic_trace(unit())
    assert_same(model, fast=pickle.loads(pickle.dumps(assert_same(model))))
