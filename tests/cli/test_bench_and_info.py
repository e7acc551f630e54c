import pytest
import torch

from steelblocks import backends
from steelblocks.cli import bench, main


@pytest.fixture(autouse=True)
def _one_call_for_each_figure(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS_PER_FIGURE", 0)


def test_bench_gives_error_times_and_memory(capsys):
    assert main(["bench", "16to8-training", "--batch-size", "1", "--device", "cpu"]) == 0
    _, _, row = capsys.readouterr().out.splitlines()
    name, shape, error, ours, reference, speed_up, saved, reference_saved = row.split()
    assert (name, shape) == ("repconv_16to8-training", "1x16x160x160")
    assert float(error) < 1e-3
    assert float(speed_up.rstrip("x")) == pytest.approx(float(reference) / float(ours), rel=0.05, abs=0.06)
    assert 16 * 160 * 160 * 4 / 2**20 < float(saved) <= float(reference_saved)


def test_bench_gives_no_figure_for_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(bench.Workload, "ours", lambda self: lambda: [self.expected[0] + 0.01])
    assert main(["bench", "16to8-deployed", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.splitlines()[-1].startswith("WRONG repconv_16to8-deployed: the result is off by")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sobel"], "they start with deform_dw5, "),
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
