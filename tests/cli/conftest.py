import pytest
import torch

import steelblocks
from steelblocks.harness.checkpoint import Checkpoint, write_checkpoint
from steelblocks.harness.data.images import stack
from steelblocks.harness.training import train as training
from steelblocks.harness.training.batches import Batch
from steelblocks.harness.training.learner import start_statistics
from tests.cli.commands import ODD_NAME, SMALL, command
from tests.harness.sets import picture, put, write_set


@pytest.fixture
def fails(capsys):
    def run(cause, *words):
        capsys.readouterr()
        assert command(*words) == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(training, "plot_history", lambda *_: None)
    monkeypatch.setattr(training, "plot_scores", lambda *_: None)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = write_set(tmp_path_factory.mktemp("data"))
    for path in root.glob("xml/*"):
        put(path, path.read_text().replace(">pit<", f">{ODD_NAME}<"))
    return root


@pytest.fixture(scope="session")
def finished(tmp_path_factory, data):
    out, before = tmp_path_factory.mktemp("run"), {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    assert command("train", data, "--out", out, SMALL) == 0
    assert {path: path.stat().st_mtime_ns for path in data.rglob("*")} == before
    return out


@pytest.fixture(scope="session")
def lively(tmp_path_factory):
    """An untrained checkpoint whose output depends on its input, as BatchNorm has seen some pictures."""
    torch.manual_seed(0)
    model = steelblocks.create_model("yolo11n", 2)
    pixels = stack([picture(seed)[0][:, :64] for seed in range(16)])
    start_statistics(model, Batch(pixels, None, 16), torch.device("cpu"))
    write_checkpoint(path := tmp_path_factory.mktemp("lively") / "a", Checkpoint(model, [ODD_NAME, "scratch"], 64))
    return path
