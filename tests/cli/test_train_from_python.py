"""`steelblocks.train`, by name and on modules of a user's own."""

import json
import os
import random
import signal
import warnings

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import steelblocks
from steelblocks import train
from steelblocks.harness.checkpoint import read_checkpoint, write_checkpoint
from steelblocks.harness.training.train import _Run
from steelblocks.models.head import Detect
from tests.cli.commands import command
from tests.harness.sets import write_set
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.usefixtures("no_plots")
SHORT = {"epochs": 3, "image_size": 64, "batch_size": 2, "warmup_epochs": 0, "device": torch.device("cpu")}


class Own(nn.Module):
    """With dropout, a frozen layer, tied weights and a buffer of integers, and no attribute of a detector's."""

    def __init__(self, classes=2):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 8, 8).requires_grad_(False), nn.Dropout(0.2))
        self.down = self.again = nn.Conv2d(8, 8, 2, 2)
        self.head = Detect([8] * 3, classes)
        self.register_buffer("order", torch.arange(8).flip(0))

    def forward(self, images):
        fine = self.stem(images)[:, self.order]
        return self.head(fine, middle := self.down(fine), self.again(middle))


def own(seed=0):
    torch.manual_seed(seed)
    return Own()


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    model, out, rows = own(), tmp_path_factory.mktemp("own"), []
    return model, out, rows, train(model, str(data), str(out), on_epoch=rows.append, validate_every=2, **SHORT)


def test_a_name_gives_the_commands_own_run(tmp_path, data, finished):
    options = {"epochs": 4, "step_images": 8, "mosaic_off_epochs": 1, "warmup_epochs": 1}
    results = train("yolo11n", data, tmp_path, **SHORT | options)
    assert results == json.loads((finished / "metrics.json").read_text())
    assert_equal(*(load_file(run / "last.safetensors") for run in (tmp_path, finished)))


def test_a_module_ends_with_the_best_weights_and_its_checkpoint_loads_into_another(trained):
    model, out, rows, results = trained
    assert [(row["epoch"], "map50" in row) for row in rows] == [(1, False), (2, True), (3, True)]
    assert results["last"]["map50"] == rows[-1]["map50"]
    fresh = own(1)
    assert steelblocks.load(out / "best.safetensors", model=fresh) is fresh
    assert_equal(fresh.state_dict(), model.state_dict())
    assert (model.training, fresh.training, model.down.weight.grad) == (False, False, None)
    assert_equal(model.stem.state_dict(), own().stem.state_dict())
    assert not torch.equal(model.down.weight, own().down.weight)
    checkpoint = read_checkpoint(out / "best.safetensors", model=fresh)
    assert (checkpoint.scale, len(checkpoint.thresholds), checkpoint.has_ranges()) == (0.8, 2, True)


def test_a_modules_run_resumes_bit_for_bit(tmp_path, data, trained, fails):
    def stop(row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(own(), data, tmp_path, on_epoch=stop, validate_every=2, **SHORT)
    fails("resume it from Python", "train", data, "--out", tmp_path, "--resume")
    rows = []
    train(own(1), data, tmp_path, resume=True, on_epoch=rows.append, device="cpu")
    assert [row["epoch"] for row in rows] == [3]
    assert_equal(*(load_file(run / "last.safetensors") for run in (tmp_path, trained[1])))


def test_a_modules_checkpoint_is_tuned_and_compared(tmp_path, data, trained, finished, capsys):
    model, best = own(1), trained[1] / "best.safetensors"
    train(model, data, tmp_path, weights=best, epochs=1, learning_rate=0, device="cpu")
    assert_equal(model.down.weight, trained[0].down.weight)
    assert read_checkpoint(tmp_path / "best.safetensors", model=model).image_size == 64
    capsys.readouterr()
    assert command("compare", finished, trained[1], "--json") == 0
    assert [row["model"].split()[0] for row in json.loads(capsys.readouterr().out)["models"]] == ["yolo11n", "Own"]


def test_a_modules_checkpoint_needs_that_module(data, trained, fails):
    path, other = trained[1] / "best.safetensors", Own(3)
    with pytest.raises(ValueError, match=r"Own of your own.*model=module"):
        steelblocks.load(path)
    fails("Own of your own", "eval", data, "--weights", path)
    before = other.down.weight.clone()
    with pytest.raises(ValueError, match=r"size mismatch for head.cv3.0.2.weight"):
        steelblocks.load(path, model=other)
    assert_equal(other.down.weight, before)


@pytest.mark.parametrize("edited", [False, True])
def test_a_detector_needs_its_module_only_if_it_was_edited(tmp_path, data, edited):
    model, path = steelblocks.create_model("yolo11n", 2, 1), tmp_path / "best.safetensors"
    model.model[11].mode = "bilinear" if edited else "nearest"
    train(model, data, tmp_path, **SHORT | {"epochs": 1})
    if edited:
        with pytest.raises(ValueError, match="Detector of your own"):
            steelblocks.load(path)
    else:
        assert_equal(steelblocks.load(path).state_dict(), model.state_dict())


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_process_is_left_as_it_was(tmp_path, data, interrupted):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        threads = torch.get_num_threads(), cv2.getNumThreads()
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return generators, threads, handlers, torch.backends.cudnn.benchmark, warnings.formatwarning, os.getcwd()

    before = state()
    try:
        train("yolo11n", data, tmp_path, on_epoch=lambda row: 1 / (not interrupted), **SHORT | {"epochs": 1})
    except ZeroDivisionError:
        assert state() == before  # while the traceback still holds the run
    assert state() == before


@pytest.mark.parametrize(("image_scale", "best"), [(0, 1), (1, 2)])
def test_on_frames_the_best_is_the_latest_epoch_near_the_highest_score(tmp_path, data, monkeypatch, image_scale, best):
    """The two validation boxes allow 0.28."""
    scores = iter([0.9, 0.7, 0.5])
    monkeypatch.setattr(_Run, "_validate", lambda *_: {"map50": 1.0, "map50_95": next(scores)})
    assert train(own(), data, tmp_path, image_scale=image_scale, **SHORT)["best"]["epoch"] == best


def test_a_run_on_windows_resumes_bit_for_bit(tmp_path, data):
    options = SHORT | {"image_scale": 1.5, "epochs": 2}
    train(own(), data, tmp_path / "whole", **options)
    with pytest.raises(ZeroDivisionError):
        train(own(), data, tmp_path / "broken", on_epoch=lambda row: 1 / 0, **options)
    train(own(1), data, tmp_path / "broken", resume=True, device="cpu")
    assert_equal(*(load_file(tmp_path / run / "last.safetensors") for run in ("whole", "broken")))


def test_a_taught_run_resumes_bit_for_bit_and_knows_what_its_teacher_saw(tmp_path, data, finished):
    teacher = read_checkpoint(finished / "last.safetensors")
    teacher.trained_on |= {"0123456789abcdef"}
    write_checkpoint(file := tmp_path / "teacher", teacher)
    options = SHORT | {"epochs": 2, "degrade": 0.5, "backgrounds": 0.2}
    train(own(), data, tmp_path / "untaught", **options)
    train(own(), data, tmp_path / "whole", teachers=[file], **options)
    with pytest.raises(ZeroDivisionError):
        train(own(), data, tmp_path / "broken", teachers=[file], on_epoch=lambda row: 1 / 0, **options)
    train(own(1), data, tmp_path / "broken", resume=True, device="cpu")
    untaught, whole, broken = (tmp_path / run / "last.safetensors" for run in ("untaught", "whole", "broken"))
    assert_equal(load_file(whole), load_file(broken))
    assert not torch.equal(load_file(whole)["down.weight"], load_file(untaught)["down.weight"])
    assert "0123456789abcdef" in read_checkpoint(broken, model=own()).trained_on


def undecoded():
    model = own()
    model.head.train = lambda mode: None
    return model


@pytest.mark.parametrize(
    ("model", "options", "error", "cause"),
    [
        (lambda: Own(3), {}, ValueError, r"2 classes.*training mode gives \[\(2, 66, 8, 8\).*gives \[\(2, 67"),
        (undecoded, {}, ValueError, r"evaluation mode gives \(2, 6, 84\)"),
        (lambda: nn.Conv2d(3, 6, 1), {}, ValueError, r"this model gives \(2, 6, 64, 64\)"),
        (lambda: steelblocks.deploy(own()), {}, ValueError, "deployed copy"),
        (own, {"lwga": True}, ValueError, "lwga is an option of a model that is given by name"),
        (own, {"weights": "neu-det"}, ValueError, "cannot load.*Missing key"),
        (own, {"teachers": "neu-det"}, ValueError, "teachers must be a list"),
        (own, {"teachers": ["neu-det"]}, ValueError, "does not know the class"),
        (own, {"epoch": 1}, TypeError, "no option 'epoch'"),
        (own, {"on_epoch": []}, TypeError, "on_epoch must be"),
        (own, {"white_level": 100}, ValueError, "white_level must be"),
        (own, {"image_scale": 1e-9}, ValueError, "image_scale"),
        (lambda: "yolo", {}, ValueError, "unknown model"),
        (lambda: "yolo11n", {"in_channels": 2}, ValueError, "in_channels must be"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, data, model, options, error, cause):
    with pytest.raises(error, match=cause):
        train(model(), data, tmp_path / "run", **SHORT | options)
    assert not (tmp_path / "run").exists()


def test_the_manuals_examples(tmp_path, monkeypatch):
    """For one epoch at a small size, and with timm's weights left random."""
    timm = pytest.importorskip("timm")
    create, page, namespace = timm.create_model, ROOT / "docs/training.md", {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))
    monkeypatch.setattr(steelblocks, "train", lambda *a, **options: train(*a, **options | SHORT | {"epochs": 1}))
    write_set(tmp_path / "DATA")
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), namespace)
    images = torch.rand(1, 3, 64, 96)
    assert_equal(namespace["loaded"](images), namespace["model"](images))
