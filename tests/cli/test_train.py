import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import steelblocks
from steelblocks.cli import main
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint
from steelblocks.harness.training import run_folder
from steelblocks.harness.training.learner import Learner
from steelblocks.harness.training.start import inherited_settings
from tests.cli.commands import SMALL, command
from tests.harness.sets import picture, put, voc_text, write_set


def test_a_run_keeps_its_record_and_eval_agrees_with_it(data, finished, capsys):
    record, metrics = (json.loads((finished / name).read_text()) for name in ("run.json", "metrics.json"))
    assert (record["recipe"]["epochs"], record["model"]["name"]) == (4, "yolo11n")
    assert record["environments"][0]["versions"]["torch"] == torch.__version__
    assert record["environments"][0]["backends"]["norm_act"] in ("cpu", "reference")
    assert json.loads((finished / "split.json").read_text())["val"] == ["images/6.png", "images/7.png"]
    assert len((finished / "history.csv").read_text().splitlines()) == 5
    assert {path.stem for path in finished.glob("*.png")} == {"losses", "precision_recall", "f1", "confusion"}
    capsys.readouterr()
    assert command("eval", data, "--weights", finished / "best.safetensors", "--json --device cpu") == 0
    scores = json.loads(capsys.readouterr().out) | {"epoch": metrics["best"]["epoch"]}
    assert scores == metrics["best"] | {"wrong": scores["wrong"]}


@pytest.mark.parametrize(
    "options", ["", "--optimizer muon --mixup 0.5 --flip-vertical 0.5 --nms-iou 0.5 --precision bf16"]
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(
    tmp_path, tmp_path_factory, data, finished, monkeypatch, fails, no_plots, options
):
    if options:
        finished = tmp_path_factory.mktemp("whole")
        assert command("train", data, "--out", finished, SMALL, options) == 0
    learn = Learner.learn

    def interrupted(self, number, batch):
        if number == 7:
            raise KeyboardInterrupt
        return learn(self, number, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "learn", interrupted)
        assert command("train", data, "--out", tmp_path, SMALL, options) == 130
    stopped = read_checkpoint(tmp_path / "last.safetensors").training
    assert (len(stopped["history"]), stopped["learner"]["pending"]) == (2, 1)
    fails("unfinished", "compare", tmp_path)
    fails("started with epochs 4", "train", data, "--out", tmp_path, "--resume --epochs 5")
    assert command("train", data, "--out", tmp_path, "--resume --device cpu") == 0
    for name in ("last.safetensors", "best.safetensors"):
        torch.testing.assert_close(load_file(tmp_path / name), load_file(finished / name), rtol=0, atol=0)
        assert read_checkpoint(tmp_path / name).nms_iou == (0.5 if options else 0.7)


def test_validating_less_often_leaves_the_weights_alone(tmp_path, data, finished):
    assert command("train", data, "--out", tmp_path, SMALL, "--validate-every 3") == 0
    with (tmp_path / "history.csv").open() as file:
        assert [bool(row["map50"]) for row in csv.DictReader(file)] == [False, False, True, True]
    assert json.loads((tmp_path / "metrics.json").read_text())["best"]["epoch"] in (3, 4)
    torch.testing.assert_close(*(load_file(run / "last.safetensors") for run in (tmp_path, finished)), rtol=0, atol=0)


def test_a_record_without_later_settings_resumes_and_compares(tmp_path, data, finished, capsys, no_plots):
    old = shutil.copytree(finished, tmp_path / "old")
    record = json.loads((old / "run.json").read_text())
    record["recipe"]["seed"] = 1
    for key in ("validate_every", "mixup", "flip_vertical", "transpose", "nms_iou", "precision"):
        del record["recipe"][key]
    (old / "run.json").write_text(json.dumps(record))
    capsys.readouterr()
    assert command("compare", finished, old, "--json") == 0
    assert [model["seeds"] for model in json.loads(capsys.readouterr().out)["models"]] == [[0, 1]]
    assert command("train", data, "--out", old, "--resume --mixup 0 --device cpu") == 0


def test_mistakes_get_one_line_and_cost_nothing(tmp_path, data, finished, fails):
    before, new = (finished / "last.safetensors").read_bytes(), tmp_path / "new"
    other = write_set(tmp_path / "other")
    fails("holds an earlier run", "train", data, "--out", finished, SMALL)
    fails("not those that", "train", other, "--out", finished, "--resume")
    fails("holds no run", "train", data, "--out", new, "--resume")
    fails("inside the data set", "train", data, "--out", data / "run")
    fails("multiple of 32", "train", data, "--out", new, "--image-size 200")
    fails("learning_rate must be", "train", data, "--out", new, "--learning-rate nan")
    fails("dlka is off", "train", data, "--out", new, "--dlka-gate product")
    fails("unknown device", "train", data, "--out", new, "--device gpu")
    fails("no such folder", "train", new, "--out", new)
    fails("has the class 'pit'", "eval", other, "--weights", finished / "last.safetensors")
    fails("test split has no", "eval", data, "--weights", finished / "last.safetensors", "--split test")
    assert (finished / "last.safetensors").read_bytes() == before
    assert not new.exists()


def test_two_runs_cannot_share_a_folder(tmp_path, data, monkeypatch, fails):
    monkeypatch.setattr(run_folder, "LOCK_SECONDS", 0)
    with run_folder.RunFolder(tmp_path).locked():
        fails("another process is training", "train", data, "--out", tmp_path, SMALL)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_epoch(tmp_path, data, monkeypatch, fails):
    learn = Learner.learn

    def poisoned(self, number, batch):
        if number == 4:
            self.model.model[0].conv.weight.data[0] = torch.nan
        return learn(self, number, batch)

    monkeypatch.setattr(Learner, "learn", poisoned)
    fails("epoch 2, batch 2: the box loss is nan", "train", data, "--out", tmp_path, SMALL)
    assert all(p.isfinite().all() for p in steelblocks.load(tmp_path / "last.safetensors").parameters())


def test_fine_tuning_onto_new_classes_switches_and_12_bit_grey(tmp_path, lively, no_plots):
    for seed in range(4):
        put(tmp_path / "data" / f"{seed}.png", picture(seed)[0].astype(np.uint16) * 16)
        put(tmp_path / "data" / f"{seed}.xml", voc_text([("abc"[seed % 3], *picture(seed)[1][0][1:])]))
    options = "--epochs 1 --in-channels 1 --lwga --lwga-layers 16 --learning-rate 0 --device cpu"
    assert command("train", tmp_path / "data", "--out", tmp_path / "run", "--weights", lively, options) == 0
    tuned, source = read_checkpoint(tmp_path / "run" / "best.safetensors"), steelblocks.load(lively)
    assert (tuned.classes, tuned.image_size, tuned.pixel_max) == (["a", "b", "c"], 64, 4095)
    assert tuned.model.config["lwga_layers"] == [16]
    assert torch.equal(tuned.model.model[1].conv.weight, source.model[1].conv.weight)
    torch.testing.assert_close(tuned.model.model[0].conv.weight, source.model[0].conv.weight.sum(1, keepdim=True))


def test_two_processes_learn_what_one_does(tmp_path, data, lively, monkeypatch, no_plots):
    """Each process normalises by its own batch, so BatchNorm is held at its running statistics on both sides."""
    options = ["--weights", str(lively), *SMALL.split(), "--epochs", "2", "--batch-size", "3", "--optimizer", "sgd"]
    script = put(
        tmp_path / "frozen.py",
        "import sys, torch\nfrom steelblocks.cli import main\n"
        "torch.nn.BatchNorm2d.train = lambda self, mode=True: torch.nn.Module.train(self, False)\nsys.exit(main())",
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*launch, script, "train", data, "--out", tmp_path / "two", *options], check=True, timeout=300)
    monkeypatch.setattr(torch.nn.BatchNorm2d, "train", lambda self, mode=True: torch.nn.Module.train(self, False))
    assert main(["train", str(data), "--out", str(tmp_path / "one"), *options]) == 0
    start, one, two = (
        torch.nn.utils.parameters_to_vector(steelblocks.load(path).parameters())
        for path in (lively, tmp_path / "one" / "last.safetensors", tmp_path / "two" / "last.safetensors")
    )
    assert (two - one).norm() < 0.01 * (one - start).norm()
    assert json.loads((tmp_path / "two" / "run.json").read_text())["environments"][0]["processes"] == 2


@pytest.mark.gpu
def test_a_run_on_a_gpu_lowers_the_loss(tmp_path, data):
    options = "--epochs 40 --image-size 64 --batch-size 4 --step-images 4 --mosaic 0 --device cuda --workers 2"
    assert command("train", data, "--out", tmp_path, options) == 0
    history = read_checkpoint(tmp_path / "last.safetensors").training["history"]
    assert history[-1]["dfl_loss"] < 0.8 * max(row["dfl_loss"] for row in history)


@pytest.mark.parametrize("size", [64, 96])
def test_llr_ends_an_epoch_on_one_small_image_and_resumes_with_the_same_words(tmp_path, size, no_plots):
    data = write_set(tmp_path / "data", train=33, val=1)
    options = f"--model yolo11n-llr --lwga-layers 22 19 --epochs 1 --image-size {size} --device cpu"
    assert command("train", data, "--out", tmp_path / "run", options) == 0
    assert command("train", data, "--out", tmp_path / "run", options, "--resume") == 0


@pytest.mark.parametrize("content", ["{}", "[1]", '{"id": 7}'])
def test_another_programs_record_is_not_taken_for_a_run(tmp_path, data, fails, content):
    put(tmp_path / "run.json", content)
    fails("was not written by", "compare", tmp_path)
    fails("was not written by", "train", data, "--out", tmp_path, "--resume", SMALL)
    fails("was not written by", "train", data, "--out", tmp_path, SMALL)
    assert (tmp_path / "run.json").read_text() == content


def test_a_run_too_short_for_a_whole_step_still_learns(tmp_path, data, no_plots):
    for name, options in (("idle", "--learning-rate 0"), ("moving", "")):
        assert command("train", data, "--out", tmp_path / name, "--epochs 1 --image-size 64", options) == 0
    idle, moving = (
        next(steelblocks.load(tmp_path / name / "last.safetensors").parameters()) for name in ("idle", "moving")
    )
    assert not torch.equal(idle, moving)


def test_turning_a_switch_off_drops_the_options_that_it_inherits():
    model = steelblocks.create_model("yolo11n", 1, sdep=True, sdep_mode="replace")
    settings = inherited_settings(Checkpoint(model, ["a"], 96), {"sdep": False})
    assert (settings["sdep"], settings["image_size"], "sdep_mode" in settings) == (False, 96, False)


def test_fine_tuning_validates_on_no_image_of_an_earlier_run(tmp_path, finished, no_plots, fails):
    """The earlier run trained on pictures 0 to 5."""
    data, out = write_set(tmp_path / "data", "YOLO", train=4, val=4), tmp_path / "run"
    put(data / "images" / "train" / "clean.png", picture(9)[0])
    options = "--epochs 1 --unlabelled clean --white-level 1023 --device cpu"
    assert command("train", data, "--out", out, "--weights", finished / "best.safetensors", options) == 0
    assert json.loads((out / "split.json").read_text())["val"] == ["images/val/6.png", "images/val/7.png"]
    tuned = read_checkpoint(out / "best.safetensors")
    assert (sum(len(key) == 16 for key in tuned.trained_on), tuned.pixel_max) == (7, 1023)
    assert tuned.trained_on > read_checkpoint(finished / "best.safetensors").trained_on
    assert command("train", data, "--out", out, "--resume --device cpu") == 0
    fails("started with unlabelled clean", "train", data, "--out", out, "--resume --unlabelled skip")


def test_frames_are_trained_on_in_windows_and_the_checkpoint_knows_their_scale(
    tmp_path, lively, capsys, fails, no_plots
):
    for seed in range(4):
        frame = np.random.default_rng(seed).integers(20, 60, (128, 2048), np.uint8)
        put(tmp_path / "data" / ("val" if seed == 3 else "train") / f"{seed}.png", frame)
        boxes = [("scratch", 1000, 40, 1032, 100)] * (seed % 2)
        put(tmp_path / "data" / ("val" if seed == 3 else "train") / f"{seed}.xml", voc_text(boxes, (2048, 128)))
    words, run = ("train", tmp_path / "data", "--weights", lively, "--epochs 1 --device cpu --out"), tmp_path / "run"
    assert command(*words, run) == 0
    assert "windows at the scale 0.5, 256×64 pixels" in capsys.readouterr().err
    checkpoint = read_checkpoint(run / "best.safetensors")
    assert (checkpoint.scale_for(2048, 128), checkpoint.scale_for(256, 256), len(checkpoint.thresholds)) == (
        0.5,
        0.5,
        1,
    )
    assert command(*words, run, "--resume") == 0
    put(run / "run.json", (run / "run.json").read_text().replace('"image_scale": 0.5', '"image_scale": 0.25'))
    fails("has image_scale 0.25", *words, run, "--resume")
    assert command(*words, tmp_path / "fitted", "--image-size 64") == 0
    assert "1 of the boxes shrink to under 4 pixels" in capsys.readouterr().err
    assert read_checkpoint(tmp_path / "fitted" / "best.safetensors").scale_for(2048, 128) is None
