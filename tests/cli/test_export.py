import ast
import json

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from steelblocks import LWGA, create_model
from steelblocks.cli import main
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.data import images
from steelblocks.harness.export import onnx_file as export
from steelblocks.harness.export.agreement import largest_errors
from steelblocks.models.blocks import C3k2
from tests.onnx_runtime import export as export_by_torch
from tests.onnx_runtime import onnx, operators, run
from tests.weights import as_if_trained

CLASSES = ["crazing", '划痕 "deep" 🔩']


def save(path, name, channels=3, **switches):
    torch.manual_seed(0)
    model = as_if_trained(create_model(name, 2, channels, **switches), torch.rand(2, channels, 96, 128))
    write_checkpoint(path, Checkpoint(model, CLASSES, 64, pixel_max=4095))
    return model


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "best.safetensors"
    save(path, "efas-yolo-n")
    return path


@pytest.mark.parametrize(
    ("name", "channels", "switches", "flags", "sampler"),
    [
        ("yolo11n-llr", 3, {}, ["--opset", "19"], {"DeformConv"}),
        ("efas-yolo-n", 1, {"dlka": True}, ["--opset", "20", "--portable"], {"GridSample"}),
        ("efas-yolo-n", 3, {"stem_edges": "canny"}, [], set()),
    ],
    ids=["llr", "grey-portable", "canny"],
)
def test_the_file_alone_is_enough(tmp_path, capsys, name, channels, switches, flags, sampler):
    model, out = save(tmp_path / "best.safetensors", name, channels, **switches), tmp_path / "new" / "model.onnx"
    assert main(["export", "--weights", str(tmp_path / "best.safetensors"), "--out", str(out), *flags]) == 0
    assert capsys.readouterr().out.startswith(f"Wrote {out}.")
    assert list(out.parent.iterdir()) == [out]
    proto = onnx.load(out)
    assert operators(proto) & {"DeformConv", "GridSample"} == sampler
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert (metadata["classes"], metadata["image_size"], metadata["model"]) == (CLASSES, 64, model.config)
    assert metadata["preprocessing"]["channels"] == ("grey" if channels == 1 else "RGB")
    assert metadata["preprocessing"]["divide_16_bit_by"] == 4095
    assert metadata["preprocessing"]["pad_value"] == images.FILL / 255
    literals = {entry.key: entry.value for entry in proto.metadata_props if entry.key in ("names", "imgsz")}
    assert [*ast.literal_eval(literals["names"]).values(), ast.literal_eval(literals["imgsz"])] == [*CLASSES, [64, 64]]
    stored = {tensor.name for tensor in proto.graph.initializer}
    for node in proto.graph.node:  # as TensorRT needs them
        assert node.op_type != "MaxPool" or len(node.output) == 1
        assert node.op_type != "Conv" or node.input[1] in stored
    x = torch.rand(3, channels, 160, 32)
    with torch.no_grad():
        assert_close(run(proto, x), model(x), atol=5e-3, rtol=1e-4)


def test_a_graph_that_disagrees_is_not_written(weights, tmp_path, monkeypatch, capsys):
    def trace_another(model, *args, trace=export._trace):
        return trace(create_model(**model.config).eval(), *args)

    monkeypatch.setattr(export, "_trace", trace_another)
    out = tmp_path / "model.onnx"
    out.write_text("an earlier export")
    assert main(["export", "--weights", str(weights), "--out", str(out)]) == 1
    assert "ONNX Runtime differs from PyTorch" in capsys.readouterr().err
    assert out.read_text() == "an earlier export"


def test_a_fixed_size_needs_only_what_opencv_4_has(tmp_path):
    model, out = save(tmp_path / "a", "yolo11n-llr", stem=True), tmp_path / "model.onnx"
    assert main(["export", "--weights", str(tmp_path / "a"), "--out", str(out), "--fixed-size"]) == 0
    assert not operators(onnx.load(out)) & {"Shape", "Range", "GridSample", "IsNaN", "ScatterElements"}
    net, x = cv2.dnn.readNetFromONNX(str(out)), torch.rand(1, 3, 64, 64)
    net.setInput(x.numpy())
    assert_close(torch.from_numpy(net.forward()), model(x), atol=5e-3, rtol=1e-4)


def test_ultralytics_runs_the_file_at_its_size_and_with_its_names(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    out, picture = tmp_path / "model.onnx", np.full((200, 200, 3), 80, np.uint8)
    picture[20:185, 118:123] = 170
    assert main(["export", "--weights", "neu-det", "--out", str(out)]) == 0
    host = pytest.importorskip("ultralytics").YOLO(out, task="detect")
    result = host(picture, verbose=False, device="cpu")[0]
    assert (result.names[int(result.boxes.cls[0])], host.predictor.imgsz) == ("scratches", [224, 224])
    rule = json.loads(next(entry.value for entry in onnx.load(out).metadata_props if entry.key == "preprocessing"))
    assert rule["divide_16_bit_by"] is None  # it knows no sensor
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(out).metadata_props}
    assert (metadata["scale"], metadata["fitted_sizes"]) == (1.12, [[200, 200]])
    assert metadata["thresholds"] == read_checkpoint("neu-det").thresholds


@torch.no_grad()
@pytest.mark.filterwarnings("ignore")  # the exporter's
def test_lwga_finds_the_same_maxima_in_silus_tail():
    """A briefly trained model gives whole channels of values far below zero."""
    block, x = C3k2(16, 16, lwga=LWGA(16, "conv")), torch.rand(2, 16, 12, 12)
    as_if_trained(block, x).cv2.bn.bias.fill_(-30)
    assert_close(run(export_by_torch(block, (x,), dynamo=False), x), block(x), atol=1e-4, rtol=1e-4)


def test_a_tipped_choice_passes_where_a_wrong_output_does_not():
    class Model(torch.nn.Module):
        def forward(self, images):
            return images.new_zeros(1, 6, 9)

    def wrong_at(points):
        return lambda images: torch.zeros(1, 6, 9).index_fill(2, torch.tensor(next(points)), 1)

    model, arguments = Model(), ((1, 3, 64, 64), export.ALLOWED)
    model.config = {"lwga": True}
    assert largest_errors("it", wrong_at(iter([[0, 1], [1, 2], [2, 3]])), model, *arguments) == (0, 0)
    for config, points in (({"lwga": True}, [[4]] * 5), ({"lwga": False, "stem_edges": "sobel"}, [[0], [1]])):
        model.config = config
        with pytest.raises(ValueError, match="it differs"):
            largest_errors("it", wrong_at(iter(points)), model, *arguments)


def compact(checkpoint, folder, *options):
    write_checkpoint(folder / "last.safetensors", checkpoint)
    return main(
        ["export", "--weights", str(folder / "last.safetensors"), "--out", str(folder / "small.safetensors"), *options]
    )


def test_a_compact_checkpoint_keeps_the_model_and_drops_the_run(weights, tmp_path, capsys):
    original = read_checkpoint(weights)
    original.training, original.training_tensors = {"history": ["/home/someone"]}, {"moment": torch.ones(9)}
    original.trained_on = frozenset(["0123456789abcdef"])
    with torch.no_grad():  # the same function, from values that fp16 cannot hold
        for unit, factor in ((original.model.model[1], 1e4), (original.model.model[3], 1e7)):
            unit.conv.weight *= factor
            unit.bn.running_mean *= factor
            unit.bn.running_var.add_(unit.bn.eps).mul_(factor**2)
    assert compact(original, tmp_path, "--nms-iou", "0.4") == 0
    assert "Half precision is within" in capsys.readouterr().out
    out = tmp_path / "small.safetensors"
    small, stored = read_checkpoint(out, training_tensors=True), load_file(out)
    assert (small.classes, small.image_size, small.pixel_max, small.nms_iou) == (CLASSES, 64, 4095, 0.4)
    assert (small.training, small.training_tensors, small.trained_on) == ({}, {}, original.trained_on)
    assert out.stat().st_size < 0.52 * weights.stat().st_size
    for name, tensor in original.model.state_dict().items():
        halved = tensor.dim() > 1 and name != "model.3.conv.weight"
        assert_close(stored[name], tensor.half() if halved else tensor, rtol=0, atol=0)
    assert stored["model.1.bn.running_var"].half().isinf().any()
    x = torch.rand(2, 3, 64, 96)
    error = (small.model(x) - original.model(x)).abs()
    assert error[:, :4].max() < 0.5
    assert error[:, 4:].max() < 0.005


def test_weights_that_half_precision_spoils_are_not_written(weights, tmp_path, capsys):
    checkpoint = read_checkpoint(weights)
    with torch.no_grad():  # the same function, from a filter that fp16 rounds to 0
        last = checkpoint.model.model[23].cv3[0]
        last[1][1].conv.weight *= 1e-9
        last[1][1].bn.running_mean *= 1e-9
        last[1][1].bn.weight *= 1e9
        last[2].bias.zero_()
    assert compact(checkpoint, tmp_path) == 1
    assert "half precision differs from PyTorch" in capsys.readouterr().err
    assert not (tmp_path / "small.safetensors").exists()


def test_a_compact_checkpoint_replaces_no_other(weights, tmp_path, capsys):
    (tmp_path / "small.safetensors").write_text("another run's")
    assert compact(read_checkpoint(weights), tmp_path) == 1
    assert "never replaces a checkpoint" in capsys.readouterr().err
    assert (tmp_path / "small.safetensors").read_text() == "another run's"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "model.onnx", "--opset", "9"], "the opset must be from 14 to 20, got 9"),
        (["--out", "model.pt"], "must end in .onnx or .safetensors"),
        (["--out", "small.safetensors", "--opset", "18"], "only for an output that ends in .onnx"),
        (["--out", "link.onnx"], "is the checkpoint itself"),
        (["--out", "link.onnx/model.onnx"], "link.onnx"),
        (["--out", "model.onnx", "--weights", "missing.safetensors"], "no such checkpoint"),
    ],
)
def test_mistakes_get_one_line(weights, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.onnx").symlink_to(weights)
    assert main(["export", "--weights", str(weights), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["link.onnx"]
