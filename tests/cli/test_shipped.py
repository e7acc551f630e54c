"""The trained detector that comes with the package, through each way in."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

import steelblocks
from steelblocks import weights
from steelblocks.cli import main
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.seen import unseen
from tests.harness.sets import put, voc_text, write_set


def test_the_file_is_small_and_holds_nothing_of_its_run():
    shipped = read_checkpoint("neu-det", training_tensors=True)
    assert weights.FILE.stat().st_size <= 8_000_000
    assert shipped.classes == ["crazing", "inclusion", "patches", "pitted_surface", "rolled-in_scale", "scratches"]
    assert sum(len(key) == 16 for key in shipped.trained_on) == 1439  # of 1,440 files, two of which are one picture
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


def test_it_scores_what_its_card_says(real_data, capsys):
    (row,) = re.findall(r"^\| all \| ([\d.]+) \| ([\d.]+) \|", weights.CARD.read_text(encoding="utf-8"), re.MULTILINE)
    assert main(["eval", str(real_data / "NEU-DET"), "--weights", "neu-det", "--json", "--device", "cpu"]) == 0
    output = capsys.readouterr()
    assert "trained on four fifths of NEU-DET" in output.err
    scores = json.loads(output.out)
    assert scores["images"] == 180
    assert (scores["map50"], scores["map50_95"]) == pytest.approx([*map(float, row)], abs=0.002)


def test_it_knows_its_images_as_roboflow_saves_them(real_data, tmp_path):
    splits = read_dataset(real_data / "NEU-DET").splits
    for name in ("train", "val"):
        for index, sample in enumerate(splits[name][:: len(splits[name]) // 30]):
            put(tmp_path / f"{name}{index}.xml", voc_text([]))
            Image.open(sample.path).resize((416, 416)).save(tmp_path / f"{name}{index}.jpg", quality=75)
    fresh = unseen(read_dataset(tmp_path).samples, read_checkpoint("neu-det").trained_on)
    assert {sample.path.stem for sample in fresh} == {f"val{index}" for index in range(30)}
