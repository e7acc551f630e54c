"""Plans and their replays: as CPU programs, as CUDA graphs, and with a stand-in for those that works on the CPU."""

import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steelblocks import _torch, backends, create_model, deploy, explain
from steelblocks.inference import calls, cuda_graph, planner, program
from steelblocks.inference.steps import Steps
from steelblocks.ops import tuning
from tests.inference.models import Model, plans_of, unit
from tests.weights import as_if_trained

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")


class RecordedGraph(TorchDispatchMode):
    """As a CUDA graph does, it runs no Python of the model's, and reads and writes the memory that it captured."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view or _torch.is_composite(func):
            self.steps.append((func, args, kwargs or {}, result))
        return result

    def capture_begin(self, capture_error_mode):
        self.steps = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for func, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param != "stand-in":
        return request.param
    stream = SimpleNamespace(wait_stream=lambda other: None, wait_event=lambda event: None)
    stand_in = SimpleNamespace(
        CUDAGraph=RecordedGraph,
        Event=lambda: SimpleNamespace(record=lambda stream: None),
        Stream=lambda device, priority: stream,
        current_stream=lambda device: stream,
        device=nullcontext,
        empty_cache=lambda: None,
        stream=nullcontext,
        is_current_stream_capturing=lambda: False,
    )
    monkeypatch.setattr(cuda_graph, "cuda", stand_in)
    monkeypatch.setattr(calls, "cuda", stand_in)
    monkeypatch.setattr(calls, "is_on_gpu", lambda x: True)
    monkeypatch.setenv("STEELBLOCKS_BACKEND", "reference")  # the stand-in replays only torch's operators
    monkeypatch.setattr(backends.choice, "name", "reference")
    return "cpu"


on_graphs = pytest.mark.parametrize("device", ["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def formula(model, x, gain=1.0):
    return model.layers(x).sigmoid() * gain * model.gain


def deployed(device):
    return deploy(Model(formula, layers=unit(2, 3), gain=1.0).to(device), half=False)


def image(device, size=5):
    return torch.randn(1, 2, size, size + 1, device=device)


def is_replayed(model, x, **kwargs):
    """Also holds the result to the model's."""
    before = {plan: plan.calls for plan in plans_of(model) if plan._replay is not None}
    assert_close(model(x, **kwargs), formula(model, x, **kwargs), atol=2e-3 if x.is_cuda else 1e-5, rtol=1e-4)
    return any(plan.calls > calls and plan in plans_of(model) for plan, calls in before.items())


def replays(model, x, **kwargs):
    return [is_replayed(model, x + step, **kwargs) for step in range(3)][-1]


@contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def changed(settings, name, value):
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)


SETTINGS = {
    "deterministic": deterministic_algorithms,
    "cudnn-deterministic": lambda: changed(torch.backends.cudnn, "deterministic", True),
    "cudnn-tf32": lambda: changed(torch.backends.cudnn, "allow_tf32", False),
    "matmul-tf32": lambda: changed(torch.backends.cuda.matmul, "allow_tf32", True),
    "attention": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
}


@on_graphs
@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_graph_is_not_replayed_under_other_numerics(device, setting):
    model, x = deployed(device), image(device)
    assert replays(model, x)
    with setting():
        assert not is_replayed(model, x)
        assert replays(model, x)


def test_kept_outputs_survive_later_calls_of_any_shape(device):
    model, inputs = deployed(device), [image(device, size) for size in (5, 7) * 4]
    outputs = [model(x) for x in inputs]
    copies = [model(x).clone() for x in inputs]
    assert [plan.calls for plan in plans_of(model)] == [7, 7]
    assert_close(outputs, copies, rtol=0, atol=0)


def test_constants_formats_and_modes_get_plans_of_their_own(device):
    model, x = deployed(device), image(device)
    with torch.inference_mode():
        assert replays(model, x)
    assert replays(model, x)
    assert replays(model, x, gain=2.0)
    assert replays(model, x, gain=3.0)
    assert [replays(model, x.contiguous(memory_format=torch.channels_last)) for _ in range(2)][-1]
    assert len(plans_of(model)) == 5
    with torch.autocast(device, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16


def test_nested_arguments_and_results(device):
    model = deploy(Model(lambda m, pair, *, extra: {"sum": pair[0] - pair[1], "rest": (extra * 2, None, "text")}))
    for step in range(9):
        a, b, c = (image(device) for _ in range(3))
        b = [b, a, a[:]][step // 3]
        result = model([a, b], extra=c)
        assert_close((result["sum"], result["rest"][0]), (a - b, c * 2))
        assert result["rest"][1:] == (None, "text")
    assert len(plans_of(model)) == 2


def test_the_least_recently_used_replay_and_plan_go(device, monkeypatch):
    monkeypatch.setattr(planner, "MAX_REPLAYS", 2)
    monkeypatch.setattr(planner, "MAX_PLANS", 3)
    model, x = deployed(device), image(device, 4)
    for size in (3, 4, 3, 5):
        assert replays(model, image(device, size))
    assert is_replayed(model, image(device, 3))
    assert [is_replayed(model, x) for _ in range(planner.PAYS_OFF + 2)] == [False] * (planner.PAYS_OFF + 1) + [True]
    oldest = plans_of(model)[0]
    model(image(device, 6))
    assert len(plans_of(model)) == 3
    assert oldest not in plans_of(model)


def test_plans_share_their_weights_and_a_limit_on_memory(monkeypatch):
    monkeypatch.setattr(program, "MAX_BYTES", 200_000)
    model = deployed("cpu")
    for size in range(50, 54):
        assert replays(model, image("cpu", size))
        assert 0 < sum(plan.nbytes for plan in plans_of(model)) <= 200_000
    assert [plan.has_replay for plan in plans_of(model)] == [False, False, True, True]
    assert len({constant for plan in plans_of(model) for constant in plan._steps.constants.values()}) == 1
    assert not replays(model, image("cpu", 200))
    assert plans_of(model)[-1].calls == 1
    assert "batch_norm + sigmoid" in explain(model)


@pytest.mark.parametrize("what", ["shapes", "weights"])
def test_what_keeps_changing_is_not_planned_again_and_again(device, what, monkeypatch):
    monkeypatch.setattr(planner, "MAX_PLANS", 2)
    model, sizes = deployed(device), random.Random(0).choices(range(2, 9), k=300)
    with mock.patch.object(planner, "capture", side_effect=planner.capture) as capture:
        for size in sizes:
            model.layers[1].bias.add_(0.01) if what == "weights" else None
            model(image(device, size if what == "shapes" else 5))
    assert 2 < capture.call_count < 30
    x = image(device)
    assert any(is_replayed(model, x) for _ in range(planner.MAX_PATIENCE + 3))


class Negated(nn.Conv2d):
    def forward(self, x):
        return -super().forward(x)


def in_inference_mode(model):
    with torch.inference_mode():
        model.layers[0].weight.mul_(2)


CHANGES = {
    "cast": lambda model: model.half().float(),
    "inner-cast": lambda model: model.layers.half().float(),
    "in-place": lambda model: model.layers[0].weight[1, 1].mul_(2),
    "data": lambda model: model.layers[0].weight.data[1, 1].mul_(2),
    "transposed": lambda model: model.layers[0].weight.transpose_(2, 3),
    "in-inference-mode": in_inference_mode,
    "statistics": lambda model: model.layers[1].running_var.add_(1),
    "state-dict": lambda model: model.state_dict()["layers.1.bias"].add_(1),
    "loaded": lambda model: model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()}),
    "parameter": lambda model: setattr(model.layers[0], "bias", nn.Parameter(model.layers[0].bias + 1, False)),
    "storage": lambda model: setattr(model.layers[0].bias, "data", model.layers[0].bias + 1),
    "attribute": lambda model: setattr(model, "gain", 2.0),
    "eps": lambda model: setattr(model.layers[1], "eps", 0.5),
    "child": lambda model: model.layers.append(nn.Tanh().eval()),
    "forward": lambda model: setattr(model.layers[1], "forward", torch.neg),
    "class": lambda model: setattr(model.layers[0], "__class__", Negated),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(device, change):
    with torch.inference_mode():
        model = deployed(device)
    x = image(device)
    assert replays(model, x)
    _old_memory = [p.detach() for p in model.parameters()]
    CHANGES[change](model)
    assert [is_replayed(model, x) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    "write", [lambda p: p.data.mul_(2), lambda p: p.numpy().__imul__(2), lambda p: p.data[-1].neg_()]
)
@pytest.mark.parametrize("filters", [3, 3000])
def test_on_the_cpu_so_does_one_that_torch_does_not_count(write, filters):
    model, x = deploy(Model(formula, layers=unit(2, filters), gain=1.0)), image("cpu")
    assert replays(model, x)
    write(model.layers[0].weight)
    assert [is_replayed(model, x) for _ in range(3)] == [False, False, True]


def test_a_mask_whose_ones_only_move():
    """Such changes can cancel in a digest."""
    model, x = deploy(Model(lambda self, x: x.relu() * self.mask.exp(), mask=torch.zeros(8))), torch.ones(1, 2, 3, 8)
    for ones in ([0, 7], [2, 5], [1, 6], [3, 4]):
        model.mask.zero_()[ones] = 1
        for _ in range(3):
            assert_close(model(x), model.mask.exp().expand_as(x))


def test_a_stamp_sees_an_attribute_or_there_is_none():
    """From Python 3.13 on, the values of an object that has few attributes lie outside its dict."""
    stamp, holder = backends.kernels_of("cpu", "digest").stamp, type("Holder", (), {})()
    holder.gain = 1
    before = stamp([vars(holder)])
    holder.gain = 2
    assert before is None or stamp([vars(holder)]) != before


@on_graphs
def test_statistics_that_training_has_moved(device, monkeypatch):
    monkeypatch.setattr(backends, "missing_reason", {"cpu": "a GPU has no digest"}.get)
    model, x = deployed(device), image(device)
    assert replays(model, x)
    model.train()(x + 5)
    assert not is_replayed(model.eval(), x)


def test_one_value_of_a_large_weight_counts_through_data():
    model, x = pickle.loads(pickle.dumps(deploy(Model(formula, layers=unit(2, 3000), gain=1.0)))), image("cpu")
    assert replays(model, x)
    model.layers[0].weight.data[1234, 1, 1, 1] = 5
    assert not is_replayed(model, x)


def test_gradients_and_training_are_eager(device):
    model, x = deployed(device), image(device)
    assert replays(model, x)
    assert not replays(model, x.clone().requires_grad_())
    assert not replays(model.requires_grad_(), x)
    assert model(x).requires_grad
    with torch.no_grad():
        assert replays(model, x)
        assert not replays(model.train(), x)


def test_a_global_hook_sees_every_layer(device):
    model, x, seen = deployed(device), image(device), []
    assert replays(model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(x)
    assert seen == [*model.layers, model.layers, model]


def test_the_plans_go_with_the_model(device):
    model = deployed(device)
    assert replays(model, image(device))
    replay, weight = weakref.ref(plans_of(model)[0]._replay), weakref.ref(model.layers[0].weight.untyped_storage())
    del model
    assert replay() is None
    gc.collect()
    assert weight() is None


@on_graphs
def test_a_write_through_a_mask_runs_without_a_graph(device):
    def function(m, x):
        return x.index_put((x > 0,), x.new_zeros(1))

    model, inputs = deploy(Model(function)), [image(device) for _ in range(5)]
    with pytest.warns(UserWarning, match="waits for values") as caught:
        outputs = [model(x) for x in inputs]
    assert len(caught) == 1
    assert_close(outputs, [function(None, x) for x in inputs])


@on_graphs
def test_no_garbage_is_collected_during_a_capture(device):
    def note(tensors):
        collecting.append(gc.isenabled())
        return [tensors[0] + 1]

    collecting = []
    cuda_graph.CapturedCall(note, [image(device)])
    assert collecting == [True, False]
    assert gc.isenabled()


@on_graphs
def test_layers_are_timed_before_the_capture_and_never_in_it(device):
    def note(plan, inputs):
        states.append(tuning._state.is_tuning)
        return evaluate(plan, inputs)

    states, evaluate = [], Steps.__call__
    with mock.patch.object(Steps, "__call__", note):
        assert replays(deployed(device), image(device))
    assert states == [True, False, False]


@pytest.mark.gpu
def test_dropped_graphs_give_their_memory_back():
    x, reserved = image("cuda", 2048), []
    for _ in range(10):
        assert replays(deployed("cuda"), x)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] < reserved[1] + 8 * x.nbytes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "refused"),
    [(lambda x, n: x * n.double(), False), (lambda x, n: x * n.to(x), True), (lambda x, n: x.copy_(n), True)],
    ids=["operand", "moved", "copied"],
)
def test_a_number_on_the_host_may_be_used_but_not_copied(function, refused, mode):
    x, number = torch.empty(3, device="meta"), torch.ones(())
    with mode(), cuda_graph._HostWatch(x.device) as watch:
        function(x, number)
    assert (watch.found is not None) == refused


def test_threads_on_their_own_streams(device):
    model, inputs = deployed(device), [image(device, 5 + index % 2) for index in range(64)]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return model(x).cpu()

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=[threads]) as pool:
        results = list(pool.map(work, inputs))
    assert_close(results, list(map(work, inputs)), rtol=0, atol=0)
    assert len(plans_of(model)) == 2


def test_export_and_compile_see_the_module(device):
    model, x, other = deployed(device), image(device), image(device)
    assert replays(model, x)
    assert_close(torch.export.export(model, (x,)).module()(other), formula(model, other))
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(other), formula(model, other))


@pytest.mark.gpu
def test_inside_a_callers_capture():
    model, x = deployed("cuda"), image("cuda")
    assert replays(model, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(x)
    x.normal_()
    graph.replay()
    assert_close(output, formula(model, x))


@pytest.mark.gpu
def test_a_model_that_copies_to_the_host_runs_as_written():
    model, inputs = deploy(Model(lambda m, x: x.cpu() + 1)), [image("cuda") for _ in range(3)]
    with pytest.warns(UserWarning, match="moves values from cuda"):
        outputs = [model(x) for x in inputs]
    assert_close(outputs, [x.cpu() + 1 for x in inputs])


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
@torch.no_grad()
def test_replays_of_a_detector_in_quick_succession(device, name):
    inputs = torch.rand(5, 2, 3, 64, 96, device=device)
    model = deploy(as_if_trained(create_model(name, 6).to(device), inputs[0]))
    results = [model(x) for x in inputs]
    (plan,) = plans_of(model)
    assert plan._replay is not None
    assert_close(results, [plan.run([x])[0] for x in inputs], rtol=0, atol=0)
    assert model.strides == (8, 16, 32)
