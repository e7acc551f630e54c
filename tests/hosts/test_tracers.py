"""torch.compile, torch.export and both ONNX exporters."""

import io

import pytest
import torch

from steelblocks import create_model, deploy
from steelblocks.ops.lwga import unpool
from steelblocks.ops.lwga.pool import pooled_size
from tests.hosts.model import assert_same, every_block, images, step
from tests.onnx_runtime import export, operators, run
from tests.weights import as_if_trained


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def test_compiled_training_step():
    model, x = every_block(), images()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(step(model, x, compiled), step(every_block(), x))


@torch.no_grad()
def test_compiled_inference_keeps_the_kernels_and_takes_any_size():
    model, graphs = every_block(), []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=record)
    for x in (images(2, 26, 38), images(4, 30, 42)):
        assert_same(compiled(x), model(x))
    assert len(graphs) == 1
    assert "steelblocks.deform_conv" in graphs[0]


@torch.no_grad()
def test_inductor():
    model, x = every_block(), images()
    assert_same(torch.compile(model, fullgraph=True)(x), model(x))


@torch.no_grad()
def test_exported_program_needs_no_steelblocks():
    """Dynamic sizes are left to the ONNX test below, whose exporter starts with torch.export."""
    model, file = every_block(), io.BytesIO()
    program = torch.export.export(model, (images(3, 41, 21),))
    assert not any(str(node.target).startswith("steelblocks") for node in program.graph.nodes)
    torch.export.save(program, file)
    file.seek(0)
    x = images(3, 41, 21)
    assert_same(torch.export.load(file).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Constant folding")
@pytest.mark.parametrize(("dynamo", "opset"), [(True, None), (False, None), (False, 14)])
@torch.no_grad()
def test_onnx_on_odd_sizes(dynamo, opset):
    model = every_block()
    proto = export(model, (images(2, 26, 38),), dynamo, opset)
    assert ("DeformConv" in operators(proto)) == (opset is None)
    assert all(len(node.output) == 1 for node in proto.graph.node if node.op_type == "MaxPool")  # for TensorRT
    for x in (images(1, 23, 39), images(3, 41, 41), images(1, 21, 42), images(1, 3, 9)):
        assert_same(run(proto, x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Constant folding")
def test_a_deployed_detector_exports_too():
    model = as_if_trained(create_model("efas-yolo-n", 2, dlka=True, lwga=True, repconv=True), images(2, 96, 128))
    proto, x = export(deploy(model), (images(2, 96, 128),), dynamo=False), images(1, 160, 96)
    assert "DeformConv" in operators(proto)
    torch.testing.assert_close(run(proto, x), model(x), atol=5e-3, rtol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (6, 1), (7, 8)])
def test_an_exported_unpool_breaks_ties_alike(size, monkeypatch):
    x, values = torch.randint(-1, 2, (3, 4, *size)).float(), torch.randn(3, 4, *map(pooled_size, size))
    expected = unpool.add_unpooled(x, values)
    monkeypatch.setattr(unpool, "is_exporting", lambda: True)
    assert torch.equal(unpool.reference(x, values)[0], expected)
