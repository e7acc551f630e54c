"""Every test runs on CUDA, and on the CPU with a stand-in that records operators and replays them in place."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steelblocks import create_model, deploy
from steelblocks.inference import capture, graphs
from steelblocks.inference.graphs import GraphReplay
from steelblocks.inference.precision import compute_in_half
from steelblocks.ops import tuning
from tests.weights import as_if_trained

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")


class RecordedGraph(TorchDispatchMode):
    """As a CUDA graph does, it runs no Python of the model's, and reads and writes the memory that it captured."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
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


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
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
        monkeypatch.setattr(capture, "cuda", stand_in)
        monkeypatch.setattr(graphs, "cuda", stand_in)
        monkeypatch.setattr(graphs, "DEVICE_TYPE", "cpu")
    return request.param


class Counted(nn.Module):
    """Counts the runs of its Python code, which a replay does not add to."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3, padding=1).requires_grad_(False)
        self.runs = 0

    def formula(self, x, gain=1.0):
        return self.conv(x).sigmoid() * gain

    def forward(self, x, gain=1.0):
        self.runs += 1
        return self.formula(x, gain)


def wrapped(device, **options):
    return GraphReplay(Counted().to(device).eval(), **options)


def image(device, size=5):
    return torch.randn(1, 2, size, size + 1, device=device)


def replays(model, x, **kwargs):
    """Checks three calls' results, and says whether the last came from a graph."""
    for _ in range(3):
        x, runs = x + 1, model.runs
        assert_close(model(x, **kwargs), model.formula(x, **kwargs))
    return model.runs == runs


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


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_a_graph_is_not_replayed_under_other_numerics(device, setting):
    model, x = wrapped(device), image(device)
    assert replays(model, x)
    with setting():
        runs = model.runs
        model(x)
        assert model.runs == runs + 1
        assert replays(model, x)


def test_layers_are_timed_in_the_first_call_and_not_in_the_capture(device):
    model, states = wrapped(device), []
    model.module.register_forward_pre_hook(lambda *_: states.append(tuning._state.is_tuning))
    assert replays(model, image(device))
    assert states == [True, False, False]


def test_kept_outputs_survive_later_calls_of_any_shape(device):
    model = wrapped(device)
    inputs = [image(device, size) for size in (5, 7) * 4]
    outputs = [model(x) for x in inputs]
    assert model.runs == 6  # for each shape: the first call, the rehearsal and the capture
    assert_close(outputs, [model.formula(x) for x in inputs])


def test_constants_formats_and_modes_get_graphs_of_their_own(device):
    model, x = wrapped(device), image(device)
    with torch.inference_mode():
        assert replays(model, x)
    assert replays(model, x)
    assert replays(model, x, gain=2.0)
    assert replays(model, x, gain=3.0)
    assert replays(model, x.contiguous(memory_format=torch.channels_last))
    with torch.autocast(device, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16


def test_nested_arguments_and_results(device):
    class Pair(nn.Module):
        def forward(self, pair, *, extra):
            return {"sum": pair[0] + pair[1], "rest": (extra * 2, None, "text")}

    model = GraphReplay(Pair().eval())
    for _ in range(4):
        a, b, c = (image(device) for _ in range(3))
        result = model([a, b], extra=c)
        assert_close((result["sum"], result["rest"][0]), (a + b, c * 2))
        assert result["rest"][1:] == (None, "text")


def test_the_least_recently_used_graph_goes(device):
    model = wrapped(device, max_graphs=2)
    for size in (3, 4, 3, 5):
        assert replays(model, image(device, size))
    runs = model.runs
    model(image(device, 3))
    assert model.runs == runs
    model(image(device, 4))
    assert model.runs == runs + 1
    with pytest.raises(ValueError, match="max_graphs"):
        wrapped(device, max_graphs=0)


def test_more_shapes_than_graphs_are_not_captured_again_and_again(device, monkeypatch):
    captures, begin = [], capture._recording
    monkeypatch.setattr(capture, "_recording", lambda graph: captures.append(1) or begin(graph))
    model, sizes = wrapped(device, max_graphs=2), random.Random(0).choices(range(2, 7), k=300)
    for size in sizes:
        model(image(device, size))
    assert 2 < len(captures) < 10
    x = image(device)
    assert any(replays(model, x) for _ in range(23))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double().float(),
        lambda model: model.module.half().float(),
        lambda model: model.conv.weight.mul_(2),
        lambda model: setattr(model.conv, "bias", nn.Parameter(model.conv.bias + 1, requires_grad=False)),
        lambda model: model.load_state_dict({key: -value for key, value in model.state_dict().items()}),
    ],
    ids=["cast", "inner-cast", "in-place", "replaced", "loaded"],
)
def test_changed_weights_drop_the_graphs(device, change):
    model, x = wrapped(device), image(device)
    assert replays(model, x)
    runs, _old_memory = model.runs, [p.detach() for p in model.parameters()]
    change(model)
    assert replays(model, x)
    assert model.runs > runs


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_graphs_of_its_own(device, duplicate):
    model, x = wrapped(device), image(device)
    assert replays(model, x)
    twin = duplicate(model)
    twin.conv.weight.neg_()
    assert replays(twin, x)
    assert replays(model, x)


def test_gradients_and_training_are_eager(device):
    model, x = wrapped(device), image(device)
    assert not replays(model, x.clone().requires_grad_())
    assert not replays(model.train(), x)
    model.eval().requires_grad_()
    assert not replays(model, x)
    assert model(x).requires_grad
    with torch.no_grad():
        assert replays(model, x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item(),
        lambda x: x[x > 0],
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.nonzero(),
        lambda x: x.index_put((x > 0,), x.new_zeros(1)),
        lambda x: x * x.new_tensor([2.0]),
    ],
    ids=["item", "mask", "branch", "nonzero", "masked-write", "literal"],
)
def test_a_model_that_needs_the_host_runs_eagerly(device, function, mode):
    module = nn.Module().eval()
    module.forward = function
    model, inputs = GraphReplay(module), [image(device) for _ in range(5)]
    with mode(), pytest.warns(UserWarning, match="waits for values|values on the host") as caught:
        outputs = [model(x) for x in inputs]
    assert len(caught) == 1
    assert_close(outputs, [function(x) for x in inputs])


def test_a_graph_keeps_the_cached_tensors_that_it_reads(device):
    cache, scratch = {}, []

    def add_grid(tensors):
        if not cache:
            cache["grid"] = torch.arange(6.0, device=device)[None]
        doubled = tensors[0] * 2
        scratch.append(weakref.ref(doubled.untyped_storage()))
        return doubled + cache["grid"]

    call = capture.CapturedCall(add_grid, [image(device)])
    grid = weakref.ref(cache.pop("grid").untyped_storage())
    del call.graph  # the stand-in holds tensors, which a CUDA graph does not
    assert grid() is not None
    assert scratch[0]() is None


def test_no_garbage_is_collected_during_a_capture(device):
    def note(tensors):
        collecting.append(gc.isenabled())
        return tensors[0] + 1

    collecting = []
    capture.CapturedCall(note, [image(device)])
    assert collecting == [True, False]
    assert gc.isenabled()


@pytest.mark.gpu
def test_dropped_graphs_give_their_memory_back():
    x, reserved = image("cuda", 2048), []
    for _ in range(10):
        assert replays(wrapped("cuda"), x)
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
    with mode(), capture._HostWatch(x.device) as watch:
        function(x, number)
    assert (watch.found is not None) == refused


def test_an_opaque_result_is_never_shared(device):
    module = nn.Module().eval()
    module.forward = lambda x: SimpleNamespace(value=x + 1)
    model, inputs = GraphReplay(module), [image(device) for _ in range(4)]
    with pytest.warns(UserWarning, match="returns a SimpleNamespace"):
        outputs = [model(x) for x in inputs]
    assert_close([output.value for output in outputs], [x + 1 for x in inputs])


def test_threads_on_their_own_streams(device):
    model, inputs = wrapped(device), [image(device, 5 + index % 2) for index in range(64)]
    expected = [model.formula(x).cpu() for x in inputs]

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return model(x).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, inputs)), expected)
    assert model.runs == 6


def test_export_and_compile_see_the_module(device):
    model, x = wrapped(device), image(device)
    model.module.forward = model.formula
    for _ in range(3):
        model(x)
    other = image(device)
    assert_close(torch.export.export(model, (x,)).module()(other), model.formula(other))
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(other), model.formula(other))


def test_a_cpu_input_is_eager():
    assert not replays(wrapped("cpu"), image("cpu"))


@pytest.mark.gpu
def test_inside_a_callers_capture():
    model, x = wrapped("cuda"), image("cuda")
    assert replays(model, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(x)
    x.normal_()
    graph.replay()
    assert_close(output, model.formula(x))


@pytest.mark.gpu
def test_a_model_that_copies_to_the_host_runs_eagerly():
    module = nn.Module().eval()
    module.forward = lambda x: x.cpu() + 1
    model, inputs = GraphReplay(module), [image("cuda") for _ in range(3)]
    with pytest.warns(UserWarning, match="not on cuda"):
        outputs = [model(x) for x in inputs]
    assert_close(outputs, [x.cpu() + 1 for x in inputs])


@pytest.mark.parametrize("hooked", [False, True])
def test_an_input_is_cast_as_it_is_copied_unless_a_hook_sees_it_first(device, hooked):
    model = nn.Conv2d(2, 3, 1).to(device).eval().requires_grad_(False)
    if hooked:
        model.register_forward_pre_hook(lambda module, args: args[0] - 4096)
    compute_in_half(model)
    replayed, x = GraphReplay(model), image(device) + 4096 * hooked
    assert all(torch.equal(replayed(x + step), model(x + step)) for step in range(4))
    (plan,) = replayed._cache.plans.values()
    assert plan.inputs[0].dtype == (torch.float32 if hooked else torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 3, 640, 640), (8, 3, 224, 224)])
@torch.no_grad()
def test_replays_in_quick_succession_equal_eager_calls(shape):
    inputs = torch.rand(20, *shape, device="cuda")
    deployed = deploy(as_if_trained(create_model("yolo11n", 6).cuda(), inputs[0]))
    for x, result in zip(inputs, [deployed(x) for x in inputs], strict=True):
        assert torch.equal(result, deployed.module(x))


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
@torch.no_grad()
def test_detectors_are_captured(device, name):
    inputs = torch.rand(3, 2, 3, 64, 96, device=device)
    detector = as_if_trained(create_model(name, 6).to(device), inputs[0])
    model = GraphReplay(detector)
    assert_close([model(x) for x in inputs], [detector(x) for x in inputs], atol=1e-3, rtol=1e-3)
    assert model.strides == (8, 16, 32)
