from unittest import mock

import pytest
import torch

from steelblocks import backends
from steelblocks.bench import peers, probes
from steelblocks.cli import bench, main


@pytest.fixture(autouse=True)
def _one_call_for_each_figure(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS_PER_FIGURE", 0)


def test_bench_gives_error_times_and_memory(capsys):
    assert main(["bench", "16to8-training", "--batch-size", "1", "--device", "cpu"]) == 0
    _, _, row = capsys.readouterr().out.splitlines()
    name, shape, error, ours, peer, reference, speed_up, saved, reference_saved = row.split()
    assert (name, shape, peer) == ("repconv_16to8-training", "1x16x160x160", "PyTorch")
    assert float(error) < 1e-3
    assert float(speed_up.rstrip("x")) == pytest.approx(float(reference) / float(ours), rel=0.05, abs=0.06)
    assert 16 * 160 * 160 * 4 / 2**20 < float(saved) <= float(reference_saved)


def test_bench_gives_the_ratio_over_the_fastest_peer_that_is_right(capsys, monkeypatch):
    """ONNX Runtime's deformable convolution is many times faster than torchvision's or ours in plain PyTorch."""
    arguments = ["bench", "deform_dw5-inference-contiguous", "--device", "cpu"]
    assert main(arguments) == 0
    assert capsys.readouterr().out.split()[-3] in ("onnxruntime", "openvino")
    for runtime in ("onnxruntime_step", "openvino_step"):
        monkeypatch.setattr(peers, runtime, lambda model, inputs: lambda: [inputs[0]])
    assert main(arguments) == 0
    assert capsys.readouterr().out.split()[-3] in ("PyTorch", "torchvision")


def test_bench_gives_no_figure_for_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(bench.Workload, "ours", lambda self: lambda: [self.expected.exact[0] + 0.01])
    assert main(["bench", "16to8-deployed", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("WRONG repconv_16to8-deployed: an error of")


def test_bench_sees_a_result_that_goes_wrong_on_the_second_call(monkeypatch):
    drifts = iter([0, 0.01])
    monkeypatch.setattr(bench.Workload, "ours", lambda self: lambda: [self.expected.exact[0] + next(drifts, 0)])
    assert main(["bench", "pool_pyramid", "--device", "cpu"]) == 1


@pytest.mark.parametrize(
    ("error", "is_usable", "starts"),
    [
        (ValueError("planted\nmore"), True, ["CRASHED pool_pyramid-inference: ValueError: planted", "head_attention"]),
        (torch.OutOfMemoryError(), True, ["UNCHECKED pool_pyramid-inference: it does not fit", "head_attention"]),
        (RuntimeError("CUDA error"), False, ["CRASHED pool_pyramid", "UNCHECKED, since that fault"]),
    ],
)
def test_bench_fails_on_a_crash_and_goes_on_if_it_can(capsys, monkeypatch, error, is_usable, starts):
    monkeypatch.setattr(probes, "pool_pyramid", mock.Mock(side_effect=error))
    monkeypatch.setattr(bench, "_is_usable", lambda device: is_usable)
    assert main(["bench", "pool_pyramid", "head_attention", "--device", "cpu"]) == 1
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row[: len(start)] for row, start in zip(rows, starts, strict=True)] == starts


def test_bench_says_when_the_reference_ran_in_place_of_a_kernel(capsys, monkeypatch):
    arguments = ["bench", "convbnact-training", "--batch-size", "1", "--device", "cpu"]
    with backends.use_backend("reference"):
        assert main(arguments) == 0
    assert capsys.readouterr().out.endswith("no kernel ran, only the reference\n")
    monkeypatch.setattr(backends, "failed", {("cpu", "norm_act"): "planted", ("cpu", "eca"): "planted"})
    try:
        assert main(arguments) == 0
    finally:
        backends._candidates.cache_clear()
    assert capsys.readouterr().out.endswith("  the reference ran norm_act\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sobel"], "they start with repconv_64, "),
        (["--batch-size", "0"], "at least 1"),
        (["--device", "cuda"], "CUDA"),
    ],
)
def test_bench_names_a_mistake(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_info_gives_each_back_end_or_its_reason(capsys, monkeypatch):
    monkeypatch.setattr(backends, "missing_reason", lambda name: None if name == "reference" else f"no {name} here")
    assert main(["info"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"torch {torch.__version__}" in lines
    missing = [f"{name} not available: no {name} here" for name in ("cpu", "triton", "cuda")]
    assert lines[-4:] == ["reference available", *missing]


@pytest.mark.parametrize(
    ("reasons", "status"),
    [(["too old"], "not available on cuda:0: too old"), ([None, "AMD"], "available; not available on cuda:1: AMD")],
)
def test_info_names_each_gpu_that_triton_does_not_serve(capsys, monkeypatch, reasons, status):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(reasons))
    monkeypatch.setattr(bench.machine, "describe", str)
    monkeypatch.setattr(backends, "missing_reason", lambda name: None)
    monkeypatch.setattr(backends, "device_reason", lambda name, index: reasons[index] if name == "triton" else None)
    assert main(["info"]) == 0
    assert f"  triton       {status}" in capsys.readouterr().out.splitlines()
