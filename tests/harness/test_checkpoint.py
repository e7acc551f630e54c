import copy
import errno
import json
import lzma
import math
import os
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import steelblocks
from steelblocks.harness import checkpoint
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from tests.weights import as_if_trained


@pytest.fixture(scope="module")
def saved():
    return Checkpoint(steelblocks.create_model("efas-yolo-n", 2, 1, sdep=False).eval(), ["划痕", "b"], 96, 4095)


@pytest.fixture(scope="module")
def description(tmp_path_factory, saved):
    write_checkpoint(path := tmp_path_factory.mktemp("checkpoint") / "a", saved)
    return json.loads(safetensors.safe_open(path, "pt").metadata()["steelblocks"])


def test_a_checkpoint_gives_back_what_went_in(tmp_path, saved):
    write_checkpoint(tmp_path / "a", saved)
    loaded, model = read_checkpoint(tmp_path / "a"), steelblocks.load(tmp_path / "a")
    assert (loaded.classes, loaded.image_size, loaded.pixel_max) == (["划痕", "b"], 96, 4095)
    assert (model.config, model.training) == (saved.model.config, False)
    torch.testing.assert_close(model.state_dict(), saved.model.state_dict(), rtol=0, atol=0)


def test_format_version_1_still_loads(tmp_path):
    """The file holds a `yolo11n` in half precision. Each tensor repeats the 7 values below, so that it compresses."""
    packed = Path(__file__).with_name("format_1.safetensors.xz").read_bytes()
    (tmp_path / "a").write_bytes(lzma.decompress(packed))
    loaded = read_checkpoint(tmp_path / "a")
    assert (loaded.classes, loaded.image_size, loaded.pixel_max) == (["pit", "scratch"], 64, 4095)
    for parameter in loaded.model.parameters():
        assert torch.equal(parameter.flatten(), (torch.arange(parameter.numel()) % 7 - 3) / 64)
    assert loaded.model(torch.ones(1, 3, 64, 64)).shape == (1, 6, 84)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_previous_file_whole(tmp_path, saved, monkeypatch, failure):
    (tmp_path / "a").write_bytes(b"previous")

    def fail(_):
        assert (tmp_path / "a").read_bytes() == b"previous"  # as a kill at this moment would leave it
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        write_checkpoint(tmp_path / "a", saved)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"previous"}


def test_other_files_get_a_clear_error(tmp_path, saved, monkeypatch):
    write_checkpoint(tmp_path / "cut", saved)
    os.truncate(tmp_path / "cut", 1_000_000)
    torch.save({"a": torch.ones(1)}, tmp_path / "pickle")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "bare")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", 2)
        write_checkpoint(tmp_path / "newer", saved)
    causes = {"cut": "truncated", "pickle": "not a safetensors", "bare": "not a steelblocks", "newer": "version 2"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            steelblocks.load(tmp_path / name)


@pytest.mark.parametrize(
    "change",
    [
        *({"image_size": size} for size in (32768, 0, 100, 224.0, "224", True, None)),
        *({"pixel_range": pair} for pair in ([0, None], [0, 0], [0, 65536], [0, 255.5], [9, 255], [255], 255)),
        *({"nms_iou": iou} for iou in (-1, 1.5, math.nan, "0.5", None)),
        *({"classes": names} for names in ("ab", ["a", "a"], [1, 2], [["a"], "b"], ["a"], {"a": 0, "b": 1})),
        *({"model": config} for config in ([], {"num_classes": 2}, {"name": "yolo11n", "num_classes": 2, "dlka": 1})),
        {"training": []},
        {"trained_on": "abc"},
        {"format_version": None},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_is_refused(tmp_path, description, change):
    safetensors.torch.save_file({}, tmp_path / "a", {"steelblocks": json.dumps(description | change)})
    with pytest.raises(ValueError, match="cannot load") as raised:
        read_checkpoint(tmp_path / "a")
    assert "state_dict" not in str(raised.value)  # the setting was the cause, and not the missing tensors


class Doubled(torch.nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


EDITS = {
    "upsampling": lambda model: setattr(model.model[11], "mode", "bilinear"),
    "activation": lambda model: setattr(model.model[1], "activation", "gelu"),
    "eps": lambda model: setattr(model.model[1].bn, "eps", 0.1),
    "subclass": lambda model: setattr(model.model[1].conv, "__class__", Doubled),
    "added": lambda model: model.model[10].m.append(torch.nn.ReLU()),
    "removed": lambda model: setattr(model.model[0], "eca", None),
    "head": lambda model: model.model[23].cv3[0].__setitem__(2, torch.nn.Conv2d(64, 3, 1)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_model_that_would_load_as_another_replaces_no_file(tmp_path, saved, edit):
    model = copy.deepcopy(saved.model)
    edit(model)
    (tmp_path / "a").write_bytes(b"previous")
    with pytest.raises(ValueError, match="was not written"):
        write_checkpoint(tmp_path / "a", replace(saved, model=model))
    assert (tmp_path / "a").read_bytes() == b"previous"


def test_a_deployed_copy_is_written_as_the_model(tmp_path, saved):
    write_checkpoint(tmp_path / "a", replace(saved, model=steelblocks.deploy(saved.model)))
    torch.testing.assert_close(steelblocks.load(tmp_path / "a").state_dict(), saved.model.state_dict(), rtol=0, atol=0)


def test_other_things_that_would_not_load_are_not_written(tmp_path, saved):
    for change in ({"classes": ["a"]}, {"image_size": 200}, {"pixel_max": 0}, {"nms_iou": 2}):
        with pytest.raises(ValueError, match="was not written"):
            write_checkpoint(tmp_path / "a", replace(saved, **change))
    with pytest.raises(TypeError, match="not a DataParallel"):
        write_checkpoint(tmp_path / "a", replace(saved, model=torch.nn.DataParallel(saved.model)))
    assert not any(tmp_path.iterdir())


def test_edits_that_keep_the_function_are_written_under_any_name(tmp_path):
    x, path = torch.rand(2, 3, 64, 64), tmp_path / os.fsdecode(b"caf\xe9")
    model = as_if_trained(steelblocks.create_model("yolo11n", 2, repconv=True), x)
    model.model[2].m[0].cv1.reparameterize()
    model.model[1].bn.momentum, model.note = 0.5, "mine"
    write_checkpoint(path, Checkpoint(torch.nn.SyncBatchNorm.convert_sync_batchnorm(model), ("a", "b"), 64))
    torch.testing.assert_close(steelblocks.load(path)(x), model(x), atol=1e-3, rtol=1e-4)
