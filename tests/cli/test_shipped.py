"""The trained detector that comes with the package, through each way in."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import steelblocks
from steelblocks import weights
from steelblocks.cli import main
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.data import Sample, read_dataset
from steelblocks.harness.data.images import read_image
from steelblocks.harness.data.seen import unseen
from steelblocks.harness.evaluate import detect_all
from steelblocks.harness.metrics import measure
from steelblocks.harness.predictor import Predictor
from steelblocks.harness.thresholds import choose_thresholds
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


def test_its_thresholds_are_the_validation_splits_and_frames_keep_its_score(real_data):
    shipped, crops = read_checkpoint("neu-det"), read_dataset(real_data / "NEU-DET").splits["val"]
    found = detect_all(shipped, crops, torch.device("cpu"))
    assert choose_thresholds(crops, found, 6) == pytest.approx(shipped.thresholds, abs=0.015)
    order, frames, samples = np.random.default_rng(0).permutation(180), np.full((2, 1024, 4096), 114, np.uint8), []
    for frame, part in zip(frames, np.split(order, [100]), strict=True):
        boxes, labels = [], np.concatenate([crops[index].labels for index in part])
        for place, index in enumerate(part):
            x, y = 200 * (place % 20), 200 * (place // 20)
            frame[y : y + 200, x : x + 200] = read_image(crops[index].path)
            boxes.append(crops[index].boxes + np.array([x, y, x, y]))
        samples.append(Sample(Path(), 4096, 1024, np.concatenate(boxes), labels, b"", 255))
    stitched = Predictor(shipped, scoring=True, device="cpu")(list(frames))
    whole, alone = (measure(*x, shipped.classes).summary["map50"] for x in ((samples, stitched), (crops, found)))
    assert whole >= 0.95 * alone
