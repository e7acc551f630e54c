import json

import pytest
import torch
from torch.testing import assert_close

from steelblocks import create_model
from steelblocks.cli import main
from steelblocks.harness import export, images
from steelblocks.harness.checkpoint import Checkpoint, write_checkpoint
from tests.onnx_runtime import onnx, operators, run
from tests.weights import as_if_trained

CLASSES = ["crazing", '划痕 "deep"']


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
    x = torch.rand(3, channels, 160, 32)
    with torch.no_grad():
        assert_close(run(proto, x), model(x), atol=5e-3, rtol=1e-4)


def test_a_graph_that_disagrees_is_not_written(weights, tmp_path, monkeypatch, capsys):
    def trace_another(model, channels, opset, trace=export._trace):
        return trace(create_model(**model.config).eval(), channels, opset)

    monkeypatch.setattr(export, "_trace", trace_another)
    out = tmp_path / "model.onnx"
    out.write_text("an earlier export")
    assert main(["export", "--weights", str(weights), "--out", str(out)]) == 1
    assert "ONNX Runtime differs from PyTorch" in capsys.readouterr().err
    assert out.read_text() == "an earlier export"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "model.onnx", "--opset", "9"], "the opset must be from 14 to 20, got 9"),
        (["--out", "last.safetensors"], "must end in .onnx"),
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
