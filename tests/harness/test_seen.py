import json

import pytest

from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.seen import hold_out, keys, trained_on
from tests.harness.sets import picture, put, voc_text, write_set


def stems(dataset):
    return ["".join(sample.path.stem for sample in found) for found in dataset.splits.values()]


def test_a_run_validates_on_nothing_that_it_or_its_source_trains_on(tmp_path):
    put(write_set(tmp_path, "YOLO", val=3) / "images" / "val" / "6.png", picture(0)[0])
    dataset = read_dataset(tmp_path)
    held = hold_out(dataset, keys(dataset.splits["val"][1:2]))
    assert stems(held) == ["012345", "8", ""]
    assert "2 of the 3 validation images" in held.problems[-1].detail
    with pytest.raises(ValueError, match="no image is left"):
        hold_out(dataset, keys(dataset.samples))


def test_one_folder_named_for_both_splits_is_divided_and_again_on_resuming(tmp_path):
    put(write_set(tmp_path, "YOLO") / "data.yaml", "train: images/train\nval: images/train\nnames: [pit, scratch]")
    dataset = read_dataset(tmp_path)
    train, val, _ = stems(held := hold_out(dataset, frozenset()))
    assert (len(val), sorted(train + val)) == (1, [*"012345"])
    assert stems(hold_out(dataset, keys(held.splits["train"]))) == stems(held)


def test_a_split_that_an_added_image_moved_is_refilled_and_again_on_resuming(tmp_path):
    seen = keys(read_dataset(write_set(tmp_path, train=60, val=0)).splits["train"])
    put(tmp_path / "images" / "new.png", picture(100)[0])
    put(tmp_path / "xml" / "new.xml", voc_text(picture(100)[1]))
    dataset = read_dataset(tmp_path)
    assert keys(dataset.splits["val"]) <= seen
    held = hold_out(dataset, seen)
    train, val, test = map(keys, held.splits.values())
    assert [len(train), len(val), len(test), len(train | val | test)] == [49, 6, 6, 61]
    assert not (val | test) & seen
    assert stems(hold_out(dataset, seen | train)) == stems(held)


def test_an_older_checkpoint_is_traced_through_its_run_folder(tmp_path):
    root = write_set(tmp_path / "data")
    for run, name, source in (("first", "images/0.png", None), ("tuned", "images/1.png", "first/best.safetensors")):
        put(tmp_path / run / "split.json", json.dumps({"root": str(root), "train": [name]}))
        put(tmp_path / run / "run.json", json.dumps({"weights": source and str(tmp_path / source)}))
    file, both = tmp_path / "tuned" / "last.safetensors", keys(read_dataset(root).samples[:2])
    assert trained_on(frozenset(), file) == both
    assert trained_on(frozenset(), file, read_dataset(root.rename(tmp_path / "moved"))) == both
    assert trained_on(frozenset("a"), file) == {"a"}
