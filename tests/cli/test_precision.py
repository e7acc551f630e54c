"""bf16 and INT8 through the commands, and the ranges that checkpoints carry for them."""

import collections
import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from steelblocks import backends, calibrate, create_model, deploy, explain
from steelblocks.cpu import low_precision
from steelblocks.harness import calibrate as calibrating
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.data import read_dataset
from steelblocks.harness.export.agreement import _pictures
from steelblocks.harness.ranges import StoredRanges
from steelblocks.harness.training import processes
from tests.cli.commands import command
from tests.onnx_runtime import onnx
from tests.weights import as_if_trained

needs_int8 = pytest.mark.skipif(not low_precision.has_products(torch.uint8), reason="this processor has no INT8")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "scratch.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/draw_scratch.py"), run_name="__main__")
    return tmp_path / "scratch.png"


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    out = tmp_path_factory.mktemp("int8") / "model.onnx"
    assert command("export --weights neu-det --precision int8 --out", out) == 0
    return out


def printed(capsys, *words):
    capsys.readouterr()
    assert command(*words, "--json --device cpu") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("int8", torch.uint8)])
def test_predict_finds_nearly_the_same(scratch, capsys, precision, dtype):
    if not low_precision.has_products(dtype):
        pytest.skip("this processor has no such products")
    exact, coarse = (
        printed(capsys, "predict", scratch, "--precision", x)["detections"][0] for x in ("fp32", precision)
    )
    assert coarse["box"] == pytest.approx(exact["box"], abs=2)
    assert 1e-4 < abs(coarse["score"] - exact["score"]) < 0.1


def test_a_gpu_is_refused_and_a_processor_without_gain_is_named(scratch, monkeypatch, fails):
    monkeypatch.setattr(low_precision, "has_products", lambda dtype: False)
    with pytest.warns(backends.FallbackWarning, match="no instructions that would be faster"):
        assert command("predict", scratch, "--precision bf16 --device cpu") == 0
    monkeypatch.setattr(processes, "choose_device", lambda name: torch.device("cuda", 0))
    for name in ("predict", "eval"):
        fails("add --device cpu", name, scratch, "--weights neu-det --precision int8")


@needs_int8
@pytest.mark.parametrize(("name", "layers"), [("neu-det", 80), ("neu-det-llr", 98), ("neu-det-efas", 77)])
def test_the_shipped_ranges_cover_its_layers_with_and_without_no_grad(name, layers):
    shipped = read_checkpoint(name)
    for mode in (torch.enable_grad, torch.no_grad):
        fast = deploy(shipped.model, precision="int8", calibration=shipped.calibration())
        with mode():
            fast(torch.zeros(1, 3, 64, 64))
        assert "not in INT8" not in explain(fast)
        assert explain(fast).count(", in INT8") >= layers


@needs_int8
@pytest.mark.parametrize(("precision", "has_vnni", "loss"), [("bf16", 1, 0.003), ("int8", 1, 0.01), ("int8", 0, 0.01)])
@pytest.mark.filterwarnings("ignore:deploy stays in fp32")
def test_the_shipped_detector_keeps_its_score(real_data, capsys, monkeypatch, precision, has_vnni, loss):
    if not has_vnni:
        monkeypatch.setattr(low_precision, "has_vnni", lambda: False)
    summary = printed(capsys, "eval", real_data / "NEU-DET", "--weights neu-det --precision", precision)
    assert summary["map50"] > 0.767 - loss


def test_a_run_ends_with_ranges_from_its_training_images(finished, data, monkeypatch):
    for name in ("best", "last"):
        assert read_checkpoint(finished / f"{name}.safetensors").has_ranges()
    read, reader = [], calibrating.read_picture
    monkeypatch.setattr(calibrating, "read_picture", lambda path: read.append(path) or reader(path))
    last, dataset = read_checkpoint(finished / "last.safetensors"), read_dataset(data)
    again = calibrating.calibrated(last, dataset)
    assert set(read) == {sample.path for sample in dataset.splits["train"]}
    torch.testing.assert_close(again.calibration(), last.calibration(), rtol=0.02, atol=1e-3)


def test_ranges_last_as_long_as_their_weights(tmp_path):
    checkpoint, path = read_checkpoint("neu-det"), tmp_path / "a"
    write_checkpoint(path, checkpoint)
    assert read_checkpoint(path).ranges == checkpoint.ranges is not None
    assert load_file(path).keys() == checkpoint.model.state_dict().keys()  # as release 0.1 needs
    checkpoint.model.model[4].cv1.bn.running_mean[0] += 1
    with pytest.raises(ValueError, match="no INT8 ranges for its weights"):
        checkpoint.calibration()
    write_checkpoint(path, checkpoint)
    assert read_checkpoint(path).ranges is None


@pytest.mark.parametrize("values", [[], {"a": "b"}, {"a": [[1], [2, 3]]}, {"a": 1e99}])
def test_damaged_ranges_get_one_line(values):
    with pytest.raises(ValueError, match="ranges are damaged"):
        StoredRanges("", values).tensors()


@needs_int8
def test_a_checkpoint_without_ranges_is_given_them(lively, data, tmp_path, capsys, fails):
    picture, out = data / "images/0.png", tmp_path / "new.safetensors"
    fails("--calibrate DATA", "predict", picture, "--precision int8 --device cpu --weights", lively)
    fails("--calibrate DATA", "export --precision int8 --out", tmp_path / "a.onnx", "--weights", lively)
    assert command("eval", data, "--precision int8 --device cpu --weights", lively) == 0
    assert "measured on the train split" in capsys.readouterr().err
    write_checkpoint(older := tmp_path / "older", replace(read_checkpoint("neu-det"), ranges=None))
    assert command("export --weights", older, "--calibrate", data, "--out", out) == 0
    assert "detections" in printed(capsys, "predict", picture, "--precision int8 --weights", out)


def test_a_compact_checkpoint_keeps_the_ranges(tmp_path):
    checkpoint = read_checkpoint("neu-det")
    ranges = checkpoint.calibration()
    checkpoint.model.model[1].conv.weight.data *= 1.0001  # which fp16 does not hold
    write_checkpoint(tmp_path / "a", replace(checkpoint, ranges=StoredRanges.of(checkpoint.model, ranges)))
    assert command("export --weights", tmp_path / "a", "--out", tmp_path / "b.safetensors") == 0
    torch.testing.assert_close(read_checkpoint(tmp_path / "b.safetensors").calibration(), ranges)


def operators_as_run(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.intra_op_num_threads = str(path.with_name("as-run.onnx")), 1
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return collections.Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def test_onnx_runtime_multiplies_in_integers(quantised):
    operators = operators_as_run(quantised)
    assert (operators["QLinearConv"], operators["Conv"]) == (80, 7)
    assert quantised.stat().st_size < 3_600_000


def test_openvino_multiplies_in_integers(quantised):
    compiled = pytest.importorskip("openvino").compile_model(quantised, "CPU", {"INFERENCE_NUM_THREADS": 1})
    images = _pictures((1, 3, 224, 224), torch.Generator().manual_seed(0))
    error = (torch.from_numpy(compiled(images.numpy())[0]) - read_checkpoint("neu-det").model(images)).abs()
    assert error[:, :4].mean() < 1.5
    assert error[:, 4:].max() < 0.1
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    kinds = [(node["layerType"].astype(str), node["runtimePrecision"].astype(str)) for node in nodes]
    assert kinds.count(("Convolution", "u8")) == 80


@pytest.mark.parametrize(("name", "flags"), [("yolo11n-llr", "--fixed-size"), ("efas-yolo-n", "--opset 19")])
def test_the_papers_detectors_are_quantised(tmp_path, name, flags):
    images = _pictures((16, 3, 64, 64), torch.Generator().manual_seed(1))
    model = as_if_trained(create_model(name, 2), images)
    ranges = StoredRanges.of(model, calibrate(model, images))
    write_checkpoint(tmp_path / "a", Checkpoint(model, ["a", "b"], 64, ranges=ranges))
    assert command("export --precision int8 --weights", tmp_path / "a", "--out", tmp_path / "a.onnx", flags) == 0
    assert operators_as_run(tmp_path / "a.onnx")["QLinearConv"] >= 70


def test_a_graph_that_its_ranges_spoil_is_not_written(tmp_path, fails):
    checkpoint = read_checkpoint("neu-det")
    narrow = StoredRanges.of(checkpoint.model, {label: x / 4 for label, x in checkpoint.calibration().items()})
    write_checkpoint(tmp_path / "a", replace(checkpoint, ranges=narrow))
    fails("in INT8 differs", "export --precision int8 --weights", tmp_path / "a", "--out", tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()
