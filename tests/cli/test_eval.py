import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from steelblocks.weights import FILE
from tests.cli.commands import command
from tests.harness.sets import put, voc_text


def test_eval_says_what_it_scores_and_spares_a_runs_pictures(data, finished, capsys, fails):
    words, before = ("eval", data, "--weights", finished / "last.safetensors"), (finished / "f1.png").read_bytes()
    assert command(*words) == 0
    assert "2 of 8 labelled images (--split val)" in capsys.readouterr().err
    fails("holds a run's own pictures", *words, "--split all --plots", finished)
    assert (finished / "f1.png").read_bytes() == before


def scores(capsys, *words):
    capsys.readouterr()
    assert command("eval", *words, "--json --device cpu") == 0
    return json.loads(capsys.readouterr().out)


def test_trained_images_are_never_scored_as_validation_images(tmp_path, finished, data, capsys, fails):
    root, weights = shutil.copytree(data, tmp_path / "data"), ("--weights", finished / "last.safetensors")
    (root / "images" / "0.png").rename(root / "images" / "renamed.png")
    (root / "xml" / "0.xml").rename(root / "xml" / "renamed.xml")
    put(root / "ImageSets" / "Main" / "val.txt", "renamed\n1\n6\n")
    put(root / "ImageSets" / "Main" / "test.txt", "2\n")
    summary = scores(capsys, root, *weights)
    assert (summary["images"], summary["trained_images"]) == (1, 2)
    fails("trained on every image of the test split", "eval", root, *weights, "--split test")


def test_clean_images_alone_give_a_rate_of_false_alarms(tmp_path, capsys):
    for seed in range(2):
        put(tmp_path / "clean" / f"{seed}.png", np.random.default_rng(seed).normal(228, 2, (200, 200)).astype(np.uint8))
    summary = scores(
        capsys, tmp_path / "clean", "--weights neu-det --split all --unlabelled clean --plots", tmp_path / "p"
    )
    assert (summary["clean_images"], summary["map50"]) == (2, None)
    assert summary["false_alarms_per_1000_clean"] == 1000
    assert [image["fault"] for image in summary["wrong"]] == ["flagged"] * 2


def test_a_hot_pixel_changes_no_score_and_the_white_level_does(tmp_path, capsys):
    image = np.full((200, 200), 80 * 16, np.uint16)
    image[20:185, 118:123] = 115 * 16
    put(tmp_path / "a.xml", voc_text([("scratches", 111, 17, 130, 188)], (200, 200)))
    words = put(tmp_path / "a.png", image).parent, "--weights neu-det --split all"
    before = scores(capsys, *words)["map50"]
    image[0, 0] = 65535
    put(tmp_path / "a.png", image)
    assert scores(capsys, *words)["map50"] == before > scores(capsys, *words, "--white-level 65535")["map50"]


def test_a_checkpoint_of_release_0_1_scores_as_it_did_there(tmp_path, capsys):
    with safe_open(FILE, "pt") as file:
        description = json.loads(file.metadata()["steelblocks"])
    for key in ("trained_on", "scale", "fitted_sizes", "thresholds"):
        del description[key]
    save_file(load_file(FILE), older := tmp_path / "older.safetensors", {"steelblocks": json.dumps(description)})
    rng, root = np.random.default_rng(0), tmp_path / "data"
    for index in range(20):
        image, x, margin = rng.normal(80, 2, (200, 200)), 20 + 8 * index, 3 + index % 7
        image[20:185, x : x + 5] += 15 + 4 * index
        put(root / f"{index}.png", image.astype(np.uint8))
        put(root / f"{index}.xml", voc_text([("scratches", x - margin, 17, x + 5 + margin, 188)], (200, 200)))
    for split, expected in (("val", [2, 1, 0.9, 0]), ("all", [20, 0.99773, 0.47062, 0.33834])):
        summary = scores(capsys, root, "--weights", older, "--split", split)
        found = [summary[key] for key in ("images", "precision", "map50_95", "threshold")]
        assert found == pytest.approx(expected, abs=1e-4)
