import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from steelblocks.harness.checkpoint import read_checkpoint, write_checkpoint
from steelblocks.weights import FILES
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
    with safe_open(FILES["neu-det"], "pt") as file:
        description = json.loads(file.metadata()["steelblocks"])
    for key in ("trained_on", "scale", "fitted_sizes", "thresholds"):
        del description[key]
    save_file(
        load_file(FILES["neu-det"]), older := tmp_path / "older.safetensors", {"steelblocks": json.dumps(description)}
    )
    rng, root = np.random.default_rng(0), tmp_path / "data"
    for index in range(20):
        image, x, margin = rng.normal(80, 2, (200, 200)), 20 + 8 * index, 3 + index % 7
        image[20:185, x : x + 5] += 15 + 4 * index
        put(root / f"{index}.png", image.astype(np.uint8))
        put(root / f"{index}.xml", voc_text([("scratches", x - margin, 17, x + 5 + margin, 188)], (200, 200)))
    for split, expected in (("val", [2, 0.9769, 0.6505, 0.66166]), ("all", [20, 0.99672, 0.61243, 0.64064])):
        summary = scores(capsys, root, "--weights", older, "--split", split)
        found = [summary[key] for key in ("images", "precision", "map50_95", "threshold")]
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """Three frames with a scratch each, ever fainter; one whose label is false; and a clean one."""
    root = tmp_path_factory.mktemp("frames")
    for index, contrast in enumerate((90, 30, 12, 0, 0)):
        image = np.random.default_rng(index).normal(80, 2, (200, 600))
        image[20:185, 318:323] += contrast
        put(root / f"{index}.png", image.astype(np.uint8))
        put(root / f"{index}.xml", voc_text([("scratches", 311, 17, 330, 188)] * (index < 4), (600, 200)))
    return root


def test_predict_runs_at_the_point_that_eval_chose(frames, tmp_path, capsys, fails):
    words, out = (frames, "--split all --weights"), tmp_path / "new" / "a.safetensors"
    for recall in (0.25, 0.75):
        out.unlink(missing_ok=True)
        chosen = scores(capsys, *words, "neu-det --scale 1.2 --recall", recall, "--out", out)
        assert chosen["defect_recall"] == recall
        assert scores(capsys, *words, out) == chosen
        assert command("predict", frames, "--json --device cpu --weights", out) == 0
        counts = [len(json.loads(line)["detections"]) for line in capsys.readouterr().out.splitlines()]
        assert sum(counts) == 4 * recall + chosen["false_alarms"]
    assert scores(capsys, *words, out, "--conf 1")["defect_recall"] == 0
    fails("exists", "eval", *words, "neu-det --recall 1 --out", out)
    assert command("eval", *words, "neu-det --recall 1") == 0
    assert "no threshold finds more than 0.75 of scratches" in capsys.readouterr().err


def test_wrong_images_are_listed_and_drawn_under_their_truth(frames, tmp_path, capsys):
    assert command("eval", frames, "--split all --weights neu-det --recall 0.75 --save", tmp_path) == 0
    assert re.search(r"3\.png +passed +1 +0", capsys.readouterr().out)
    assert not (tmp_path / "4.png.jpg").exists()
    coloured = np.ptp(np.array(Image.open(tmp_path / "3.png.jpg")), axis=2) > 30
    truth, found = np.split(coloured, 2)
    assert (truth[100, 305:312].any(), found.any()) == (True, False)


def test_a_checkpoint_without_a_scale_is_fitted_as_before_and_can_be_given_one(frames, tmp_path, capsys):
    older = replace(read_checkpoint("neu-det"), image_size=128, scale=None, fitted_sizes=(), thresholds=None)
    write_checkpoint(tmp_path / "a", older)
    assert command("eval", frames, "--split all --weights", tmp_path / "a") == 0
    assert "600×200 is shrunk 5 times" in capsys.readouterr().err
    words = frames, "--split all --weights"
    before = scores(capsys, *words, tmp_path / "a")
    assert before == scores(capsys, *words, tmp_path / "a", "--conf 0.25 --scale fit --out", tmp_path / "b")
    assert before == scores(capsys, *words, tmp_path / "b")
    newer = read_checkpoint(tmp_path / "b")
    assert (newer.scale, newer.fitted_sizes) == (128 / 600, ((600, 200),))
