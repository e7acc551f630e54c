"""The trained detectors that come with the package, through each way in."""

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

MODELS = {"neu-det": "yolo11n", "neu-det-llr": "yolo11n-llr", "neu-det-efas": "efas-yolo-n"}
each = pytest.mark.parametrize("name", MODELS)


def test_the_files_are_small():
    assert sum(file.stat().st_size for file in weights.FILES.values()) <= 20_000_000


@each
def test_a_file_holds_its_papers_model_and_nothing_of_its_run(name):
    shipped = read_checkpoint(name, training_tensors=True)
    assert shipped.config == steelblocks.create_model(MODELS[name], 6).config
    assert shipped.classes == ["crazing", "inclusion", "patches", "pitted_surface", "rolled-in_scale", "scratches"]
    assert sum(len(key) == 16 for key in shipped.trained_on) == 1439 + 120  # two of NEU-DET's 1,440 are one picture
    assert (shipped.training, shipped.training_tensors) == ({}, {})


@pytest.mark.parametrize("name", [None, *MODELS])
def test_predict_finds_the_demos_scratch_and_says_which_model_did(tmp_path, monkeypatch, capsys, name):
    monkeypatch.setattr(sys, "argv", ["", picture := str(tmp_path / "scratch.png")])
    drawn = runpy.run_path(str(Path(__file__).parents[2] / "examples/draw_scratch.py"), run_name="__main__")
    assert main(["predict", picture, "--json", *(["--weights", name] if name else [])]) == 0
    output, name = capsys.readouterr(), name or "neu-det"
    best = json.loads(output.out)["detections"][0]
    assert best["class"] == "scratches"
    assert best["box"] == pytest.approx([drawn["MIDDLE"], drawn["TOP"], drawn["MIDDLE"], drawn["BOTTOM"]], abs=20)
    (line,) = output.err.splitlines()
    assert f"{name}, {MODELS[name]} at 224 pixels" in line
    assert "no clean steel but drawings" in line


@each
def test_a_sharp_scratch_is_found_on_a_frame_and_nothing_else_is(name):
    frame = np.full((512, 1536), 80, np.uint8)
    frame[220:385, 918:923] = 170
    predictor = Predictor(name, device="cpu", count=1)
    found = predictor(frame)
    assert predictor.classes[found.labels[0]] == "scratches"
    assert found.boxes[0] == pytest.approx([920, 220, 920, 385], abs=20)
    assert abs(found.boxes[:, ::2] - 920).max() < 30


@each
def test_clean_steel_raises_no_alarm(name):
    rng, across = np.random.default_rng(0), np.linspace(0, 1, 200)
    plates = [120 + 0 * across, 70 + 100 * across, 150 + rng.normal(0, 4, 200), np.where(across < 0.2, 10, 130)]
    crops = [(plate + rng.normal(0, noise, (200, 200))).clip(0, 255) for plate in plates for noise in (2, 6)]
    found = Predictor(name, device="cpu", count=8)([crop.astype(np.uint8) for crop in crops])
    assert [len(x.scores) for x in found] == [0] * 8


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


@each
def test_it_scores_what_its_card_says(real_data, capsys, name):
    (cells,) = re.findall(r"^\| all \|(.*)\|$", weights.CARD.read_text(encoding="utf-8"), re.MULTILINE)
    row = cells.split("|")[2 * list(MODELS).index(name) :][:2]
    assert main(["eval", str(real_data / "NEU-DET"), "--weights", name, "--json", "--device", "cpu"]) == 0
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
