import errno
import lzma
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import steelblocks
from steelblocks.harness import checkpoint
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.transfer import transfer


@pytest.fixture(scope="module")
def saved():
    return Checkpoint(steelblocks.create_model("efas-yolo-n", 2, 1, sdep=False).eval(), ["划痕", "b"], 96, 4095)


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


def test_transfer_follows_class_names(saved):
    model = steelblocks.create_model("efas-yolo-n", 2, 1, sdep=False)
    fresh = model.model[23].cv3[0][2].weight.clone()
    assert transfer(saved, model, ["b", "new"]) > 0.99
    old, new = saved.model.model, model.model
    assert torch.equal(new[1].conv.weight, old[1].conv.weight)
    assert torch.equal(new[23].cv3[0][2].weight, torch.stack([old[23].cv3[0][2].weight[1], fresh[1]]))
    with pytest.raises(ValueError, match="fit only"):
        transfer(saved, steelblocks.create_model("yolo11s", 2), ["a", "b"])
