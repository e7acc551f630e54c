"""The trained detector that comes with the package, through each way in."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import steelblocks
from steelblocks import weights
from steelblocks.cli import main
from steelblocks.harness import train as training
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from tests.harness.sets import write_set


def test_the_file_is_small_and_holds_nothing_of_its_run():
    shipped = read_checkpoint("neu-det", training_tensors=True)
    assert weights.FILE.stat().st_size <= 8_000_000
    assert shipped.classes == ["crazing", "inclusion", "patches", "pitted_surface", "rolled-in_scale", "scratches"]
    assert (shipped.training, shipped.training_tensors) == ({}, {})


@pytest.mark.parametrize("named", [[], ["--weights", "neu-det"]], ids=["default", "named"])
def test_predict_finds_the_demos_scratch_and_says_which_model_did(tmp_path, monkeypatch, capsys, named):
    monkeypatch.setattr(sys, "argv", ["", picture := str(tmp_path / "scratch.png")])
    drawn = runpy.run_path(str(Path(__file__).parents[2] / "examples/draw_scratch.py"), run_name="__main__")
    assert main(["predict", picture, "--json", *named]) == 0
    output, shipped = capsys.readouterr(), read_checkpoint("neu-det")
    best = json.loads(output.out)["detections"][0]
    assert best["class"] == "scratches"
    assert best["box"] == pytest.approx([drawn["MIDDLE"], drawn["TOP"], drawn["MIDDLE"], drawn["BOTTOM"]], abs=20)
    (line,) = output.err.splitlines()
    assert f"{shipped.model.config['name']} at {shipped.image_size} pixels" in line
    assert "none without a defect" in line


def test_a_users_file_of_the_same_name_wins_and_a_folder_does_not(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    picture = str(write_set(tmp_path / "data") / "images/0.png")
    Path("neu-det").mkdir()
    assert steelblocks.load("neu-det").num_classes == 6
    Path("neu-det").rmdir()
    write_checkpoint("neu-det", Checkpoint(steelblocks.create_model("yolo11n", 1), ["pit"], 64))
    assert steelblocks.load("neu-det").num_classes == 1
    assert main(["predict", picture, "--weights", "neu-det"]) == 0
    assert "shipped" not in capsys.readouterr().err
    assert main(["predict", picture]) == 0
    assert "shipped" in capsys.readouterr().err


def test_export_takes_the_name(tmp_path):
    assert main(["export", "--weights", "neu-det", "--out", str(tmp_path / "copy.safetensors")]) == 0
    copied, shipped = (steelblocks.load(path).state_dict() for path in (tmp_path / "copy.safetensors", weights.FILE))
    torch.testing.assert_close(copied, shipped, rtol=0, atol=0)


def test_train_starts_from_it_and_records_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "plot_history", lambda *_: None)
    monkeypatch.setattr(training, "plot_scores", lambda *_: None)
    options = ["--weights", "neu-det", "--epochs", "1", "--image-size", "64", "--learning-rate", "0", "--device", "cpu"]
    assert main(["train", str(write_set(tmp_path / "data")), "--out", str(tmp_path / "run"), *options]) == 0
    assert json.loads((tmp_path / "run/run.json").read_text())["weights"] == "neu-det"
    tuned, shipped = steelblocks.load(tmp_path / "run/last.safetensors"), steelblocks.load("neu-det")
    torch.testing.assert_close(tuned.model[1].conv.weight, shipped.model[1].conv.weight)


def test_it_scores_what_its_card_says(real_data, capsys):
    (row,) = re.findall(r"^\| all \| ([\d.]+) \| ([\d.]+) \|", weights.CARD.read_text(encoding="utf-8"), re.MULTILINE)
    assert main(["eval", str(real_data / "NEU-DET"), "--weights", "neu-det", "--json", "--device", "cpu"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["map50"], scores["map50_95"]) == pytest.approx([*map(float, row)], abs=0.002)
