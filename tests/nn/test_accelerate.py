import copy
import io
import pickle
import sys
import threading

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

from steelblocks import DeformConv2d, accelerate, deploy, explain
from tests.maps import assert_all_close, feature_map, result_and_gradients
from tests.onnx_runtime import export, operators, run
from tests.plain import deformable_hosts as hosts

MAIN_STYLES = [hosts.ModuleAttribute, hosts.Subclass, hosts.AsksTheClass]


class Watch(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes whose deformable convolutions run, forward or backward."""

    def __init__(self):
        super().__init__()
        self.owners = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.owners |= {op.namespace} if "deform_conv" in str(op) else set()
        return op(*args, **(kwargs or {}))


def image(grad=False):
    return feature_map(2, 4, 7, 8, grad=grad)


def owners(function, *args):
    with Watch() as watch:
        function(*(args or [image()])).sum().backward()
    return watch.owners


def pair_of(style):
    """Two models with the same weights, of which the second is accelerated."""
    plain = nn.Sequential(style())
    return plain, accelerate(copy.deepcopy(plain))


@pytest.mark.parametrize("style", hosts.STYLES)
def test_every_style_is_served_and_no_other_model(style):
    (plain, fast), x = pair_of(style), image(grad=True)
    assert (owners(fast), owners(plain), owners(style())) == ({"steelblocks"}, {"torchvision"}, {"torchvision"})
    assert_all_close(result_and_gradients(fast, x), result_and_gradients(plain, x))
    assert list(fast.state_dict()) == list(plain.state_dict())
    for ours, theirs in zip(fast.modules(), plain.modules(), strict=True):
        assert isinstance(ours, type(theirs))
        assert type(ours).__name__ == type(theirs).__name__
    classes = list(map(type, fast.modules()))
    assert list(map(type, accelerate(fast).modules())) == classes


def test_only_the_modules_that_need_it_change():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = (
                self.make(),
                nn.Sequential(hosts.Alias(), torchvision.models.resnet.BasicBlock(4, 4)),
            )

        def make(self):
            return hosts.Subclass()

        def forward(self, x):
            return self.first(self.rest(x))

    model = Parent()
    before = {name: type(module) for name, module in model.named_modules()}
    changed = [name for name, module in accelerate(model).named_modules() if type(module) is not before[name]]
    assert changed == ["first", "rest.0"]


def test_any_method_may_be_the_way_in():
    class Tracker(hosts.Base):
        def align(self, x):
            return hosts.dcn(*self.arguments(x))

    assert owners(accelerate(Tracker()).align) == owners(accelerate(hosts.Alias()).forward) == {"steelblocks"}


def test_an_autograd_function_under_the_name_of_its_apply():
    class Sample(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *args):
            return hosts.dcn(*args)

    sample = Sample.apply

    class Layer(hosts.Base):
        def forward(self, x):
            return sample(*self.arguments(x))

    with Watch() as watch:
        accelerate(Layer())(image())
    assert watch.owners == {"steelblocks"}


def test_a_helper_that_is_yet_to_be_imported(tmp_path, monkeypatch):
    class Lazy(hosts.Base):
        def forward(self, x):
            from not_yet_imported import sample

            return sample(*self.arguments(x))

    (tmp_path / "not_yet_imported.py").write_text("from torchvision.ops import deform_conv2d as sample")
    monkeypatch.syspath_prepend(tmp_path)
    model = accelerate(Lazy())
    assert "not_yet_imported" not in sys.modules
    assert owners(model) == {"steelblocks"}
    del sys.modules["not_yet_imported"]


def test_a_class_that_has_no_file():
    namespace = {"Base": hosts.Base, "sample": hosts.dcn}
    exec("class Layer(Base):\n def forward(self, x): return sample(*self.arguments(x))", namespace)
    assert owners(accelerate(namespace["Layer"]())) == {"steelblocks"}


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("style", [*MAIN_STYLES, hosts.Decorated, hosts.Stored])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded])
def test_a_copy_is_accelerated_and_independent(style, clone):
    (plain, fast), x = pair_of(style), image()
    twin = clone(fast)
    assert list(map(type, twin.modules())) == list(map(type, fast.modules()))
    nn.init.zeros_(fast[0].offset.weight)
    assert owners(twin) == {"steelblocks"}
    assert_close(twin(x), plain(x))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error):
    def fail(*_):
        raise error

    plain, fast = pair_of(hosts.Alias)
    fast[0].offset.register_forward_hook(fail)
    with pytest.raises(error):
        fast(image())
    assert owners(plain) == {"torchvision"}


def test_another_thread_is_not_served_meanwhile():
    (plain, fast), seen = pair_of(hosts.Alias), []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: seen.append(owners(plain)))
        thread.start()
        thread.join()

    fast[0].offset.register_forward_hook(meanwhile)
    assert (owners(fast), seen) == ({"steelblocks"}, [{"torchvision"}])


@pytest.mark.parametrize("style", MAIN_STYLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(style, dtype):
    (plain, fast), x = pair_of(style), image().to(dtype)
    with torch.autocast("cpu"):
        actual = fast(x)
    assert actual.dtype == dtype  # as torchvision's on a GPU; on the CPU that refuses autocast's mixed dtypes
    assert_all_close([actual], [plain(x.float())], 3e-2)


@pytest.mark.parametrize("style", [*MAIN_STYLES, hosts.Overload, hosts.Checkpointed])
def test_compile(style):
    (plain, fast), x, graphs = pair_of(style), image(grad=True), []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    for model in (fast, plain):
        actual = result_and_gradients(torch.compile(model, backend=backend, fullgraph=True), x)
        assert_all_close(actual, result_and_gradients(plain, x))
    assert [("ops.steelblocks" in code, "ops.torchvision" in code) for code in graphs] == [(True, False), (False, True)]


def test_compile_where_the_compiler_gives_up_on_the_forward_pass():
    class Loop(hosts.Base):
        def forward(self, x):
            for _ in range(2):
                torch._dynamo.graph_break()
                x = hosts.dcn(*self.arguments(x)).sin().mul(x.cos()).sub(x.neg()).add(x.abs())
            return x

    (plain, fast), x = pair_of(Loop), image()
    assert_close(torch.compile(fast, backend="eager")(x), plain(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("style", "dynamo"), [(hosts.ModuleAttribute, True), (hosts.Subclass, False)])
def test_onnx(style, dynamo):
    plain, fast = pair_of(style)
    proto, x = export(fast.eval(), (image().contiguous(),), dynamo), torch.randn(3, 4, 9, 6)
    assert "DeformConv" in operators(proto)
    assert_close(run(proto, x), plain(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("style", MAIN_STYLES)
@pytest.mark.parametrize("nested", [False, True])
def test_deploy(style, nested):
    plain = nn.Sequential(style()) if nested else style()
    for model in (plain, accelerate(copy.deepcopy(plain))):
        deployed = saved_and_loaded(deploy(model))
        for _ in range(4):
            assert_close(deployed(x := image()), plain(x), atol=1e-5, rtol=1e-5)
        assert "deform" in explain(deployed)
        assert "as written" not in explain(deployed)
    assert owners(plain) == {"torchvision"}


@pytest.mark.parametrize("accelerated_first", [False, True])
@pytest.mark.parametrize("style", [hosts.Subclass, hosts.AsksTheClass])
def test_a_parametrization_comes_and_goes(style, accelerated_first):
    model, x = style(), image()
    layer, expected = getattr(model, "layer", model), model(x)
    steps = [lambda: parametrizations.weight_norm(layer), lambda: accelerate(model)]
    for step in reversed(steps) if accelerated_first else steps:
        step()
    assert owners(model) == {"steelblocks"}
    parametrize.remove_parametrizations(layer, "weight")
    assert owners(model) == owners(copy.deepcopy(model)) == {"steelblocks"}
    assert_close(model(x), expected)


def test_a_graph_module():
    plain, x = nn.Sequential(hosts.FromImport(), hosts.Operator(), nn.ReLU()), image()
    graph = accelerate(create_feature_extractor(plain, {"2": "last"}))
    assert owners(lambda x: graph(x)["last"]) == {"steelblocks"}
    assert_close(graph(x)["last"], plain(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="TorchScript module keeps torchvision's"):
        accelerate(torch.jit.trace(hosts.Alias(), image()))


def test_only_a_layer_that_was_torchvisions_passes_for_one():
    layer = accelerate(torchvision.ops.DeformConv2d(2, 2, 1))
    assert type(layer) is DeformConv2d
    assert isinstance(layer, torchvision.ops.DeformConv2d)
    assert not isinstance(DeformConv2d(2, 2, 1), torchvision.ops.DeformConv2d)
