"""Run folders that were interrupted, edited or robbed of a file."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import cv2
import pytest
import safetensors.torch
import torch

from steelblocks.harness.checkpoint import read_checkpoint
from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.seen import keys_and_likenesses
from steelblocks.harness.training.learner import Learner
from tests.cli.commands import SMALL, command
from tests.harness.sets import put, write_set


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, data):
    """After two epochs of four."""
    out, learn = tmp_path_factory.mktemp("stopped"), Learner.learn

    def interrupted(self, number, batch):
        if number == 6:
            raise KeyboardInterrupt
        return learn(self, number, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "learn", interrupted)
        assert command("train", data, "--out", out, SMALL) == 130
    return out


def linked(run, folder):
    """A copy for the cost of its small files."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for path in run.glob("*.safetensors"):
        os.link(path, folder / path.name)
    return folder


@pytest.fixture
def run(tmp_path, stopped, no_plots):
    return linked(stopped, tmp_path / "run")


def change(content, path, value):
    *parents, key = path
    for parent in parents:
        content = content[parent]
    content[key] = value


def edit_record(run, path, value):
    record = json.loads((run / "run.json").read_text())
    change(record, path.split("."), value)
    (run / "run.json").write_text(json.dumps(record))


def edit_training(file, path, value):
    description = json.loads(safetensors.safe_open(file, "pt").metadata()["steelblocks"])
    change(description, ["training", *path], value)
    tensors = safetensors.torch.load(file.read_bytes())
    file.unlink()
    safetensors.torch.save_file(tensors, file, {"steelblocks": json.dumps(description)})


def checkpoints(run):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in run.glob("*.safetensors")}


def epoch_of(file):
    return len(read_checkpoint(file).training["history"])


def test_an_interrupted_record_names_the_back_ends_that_ran(stopped):
    served = json.loads((stopped / "run.json").read_text())["environments"][0]["backends"]
    assert served["norm_act"] == "cpu"
    assert served["head_attention"] == "cpu, reference"  # its kernel serves validation alone
    assert "deform_conv" not in served


def test_without_the_last_checkpoint_the_best_is_kept(run, data, fails):
    (run / "last.safetensors").replace(run / "best.safetensors")
    before = checkpoints(run)
    fails("no last.safetensors to resume from", "train", data, "--out", run, "--resume")
    assert checkpoints(run) == before


@pytest.mark.parametrize("epoch", [1, 2], ids=["killed-in-the-first-save", "ahead"])
def test_only_a_higher_score_replaces_the_best(run, data, epoch):
    history = read_checkpoint(run / "last.safetensors").training["history"][:epoch]
    history[-1]["map50_95"] = 0.99
    edit_training(run / "best.safetensors", ["history"], history)
    if epoch == 1:
        (run / "last.safetensors").unlink()
    edit_record(run, "recipe.epochs", 3)
    before = read_checkpoint(run / "best.safetensors")
    assert command("train", data, "--out", run, "--resume --device cpu") == 0
    best, last = (read_checkpoint(run / f"{name}.safetensors") for name in ("best", "last"))
    torch.testing.assert_close(best.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    assert (best.training, epoch_of(run / "last.safetensors")) == (before.training, 3)
    assert [checkpoint.has_ranges() for checkpoint in (before, best, last)] == [False, True, True]
    assert json.loads((run / "metrics.json").read_text())["best"]["epoch"] == epoch


def test_fewer_epochs_than_are_done_end_the_run_even_without_a_best(run, data):
    edit_record(run, "recipe.epochs", 1)
    (run / "best.safetensors").unlink()
    assert command("train", data, "--out", run, "--resume --device cpu") == 0
    assert epoch_of(run / "best.safetensors") == epoch_of(run / "last.safetensors") == 2


def test_more_epochs_for_a_run_that_ended_point_to_fine_tuning(tmp_path, finished, data, fails):
    run = linked(finished, tmp_path / "run")
    edit_record(run, "recipe.epochs", 9)
    fails("pass --weights", "train", data, "--out", run, "--resume")
    assert checkpoints(run) == checkpoints(finished)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        *(("recipe.epochs", value, "epochs must be an integer") for value in ("4", 4.5, None, True, 10**400)),
        ("recipe.learning_rate", [], "learning_rate must be a number"),
        ("recipe.speed", 1, "speed"),
        ("recipe.optimizer", "sgd", "its optimiser is not sgd"),
        ("recipe.image_size", 96, "has image_size 96"),
        ("recipe.nms_iou", 0.1, "has nms_iou 0.1"),
        ("model.repconv", True, "has repconv True"),
        ("model.name", ["yolo"], "unknown model"),
        ("model", {}, "name"),
        ("classes", ["a", "b"], "has classes"),
        ("white_level", 4095, "has white_level 4095"),
        ("white_level", "4095", "white_level must be"),
        ("unlabelled", 1, "unlabelled must be"),
        ("classes", [], "class names"),
        *((key, 7, f"its {key} cannot be 7") for key in ("recipe", "model", "weights", "environments", "split")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_gets_one_line_and_costs_nothing(run, stopped, data, fails, path, value, cause):
    edit_record(run, path, value)
    fails(cause, "train", data, "--out", run, "--resume --device cpu")
    assert checkpoints(run) == checkpoints(stopped)


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (["history"], [], "does not hold the history"),
        (["history", 1, "map50_95"], "high", "does not hold the history"),
        (["history", 0], {"epoch": 1}, "does not hold the history"),
        (["learner"], {}, "cannot resume"),
        (["learner", "steps"], -1, "steps must be"),
    ],
)
def test_a_bad_state_gets_one_line(run, data, fails, path, value, cause):
    edit_training(run / "last.safetensors", path, value)
    fails(cause, "train", data, "--out", run, "--resume --device cpu")


def test_bad_metrics_get_one_line(tmp_path, finished, fails):
    shutil.copy(finished / "run.json", tmp_path)
    (tmp_path / "metrics.json").write_text('{"best": {"map50": "1"}, "last": {}}')
    fails("map50 must be a number", "compare", tmp_path)


def test_an_interrupted_run_of_release_0_1_ends_as_it_did_there(tmp_path, no_plots):
    """Three epochs of four on `write_set`, with tensors that repeat 251 values so that they compress."""
    with tarfile.open(Path(__file__).with_name("run_1.tar.xz")) as archive:
        for member in archive:
            put(tmp_path / "run" / member.name, archive.extractfile(member).read())
    assert command("train", write_set(tmp_path / "data"), "--out", tmp_path / "run", "--resume --device cpu") == 0
    last = read_checkpoint(tmp_path / "run" / "last.safetensors")
    losses = [last.training["history"][3][f"{term}_loss"] for term in ("box", "class", "dfl")]
    expected = [0.147066, 116.007, 0.0838403, 4.66603e-06, 7.81151e-07]
    if cv2.__version__.startswith("4."):  # which warps pictures a little differently, in that release too
        expected = [0.141489, 116.058, 0.0803220, 4.68481e-06, 8.01164e-07]
    # The order of sums, which differs between instruction sets and back ends, moves the biases by up to 1.6e-8.
    assert losses + last.model.model[23].cv3[0][2].bias.tolist() == pytest.approx(expected, rel=1e-3, abs=2e-8)
    assert last.trained_on == keys_and_likenesses(read_dataset(tmp_path / "data"))
