import json

import numpy as np
import pytest
from PIL import Image

from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.seen import hold_out, keys, keys_and_likenesses, trained_on, unseen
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


def clean_set(root, pictures):
    for name, pixels in pictures.items():
        put(root / name, pixels)
    return read_dataset(root, "clean")


def test_a_copy_is_known_after_resizing_and_compression(tmp_path):
    seen = keys_and_likenesses(read_dataset(write_set(tmp_path / "data")))
    copies = {f"{i}.jpg": np.array(Image.fromarray(picture(i)[0]).convert("RGB").resize((416, 416))) for i in range(8)}
    copies["deep.png"] = picture(0)[0].astype(np.uint16) * 16
    assert [sample.path.stem for sample in unseen(clean_set(tmp_path / "copy", copies).samples, seen)] == ["6", "7"]


def test_pictures_that_only_look_alike_are_not_taken_for_copies(tmp_path):
    """Views of one part with a defect each; frames with one mark and their own grain; and drawings without grain."""
    rng, pictures = np.random.default_rng(0), {}
    for index in range(12):
        kinds = {"part": picture(0)[0], "frame": rng.normal(80, 1, (200, 200)), "drawing": np.full((90, 70), index + 9)}
        for kind, pixels in kinds.items():
            pixels[10:50, (index if kind == "part" else 0) + 30] = 200
            pictures[f"{kind}{index}.png"] = pixels.round().astype(np.uint8)
    earlier = {name: pictures.pop(name) for name in [*pictures][:18] if name[0] != "d" or name == "drawing0.png"}
    dataset = clean_set(tmp_path / "earlier", earlier)
    dataset.splits["train"] = dataset.samples
    later = clean_set(tmp_path / "later", pictures).samples
    assert unseen(later, keys_and_likenesses(dataset)) == later
