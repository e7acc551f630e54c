import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from steelblocks.harness.checkpoint import read_checkpoint, write_checkpoint
from steelblocks.harness.data import read_dataset
from tests.cli.commands import command
from tests.harness.sets import picture, put


def test_predict_reads_each_mode_alike_and_never_calls_a_broken_image_clean(tmp_path, lively, capsys):
    images = tmp_path / "images"
    put(images / "broken.jpg", b"\xff\xd8 and no more")
    put(images / "other" / "L.png", picture(1)[0])
    for mode in ("L", "P", "RGB", "RGBA"):
        Image.fromarray(picture(0)[0]).convert(mode).save(images / f"{mode}.png")
    words = (
        "predict",
        images,
        images / "absent.png",
        "--weights",
        lively,
        "--conf 0.001 --json --save",
        tmp_path / "out",
    )
    assert command(*words) == 1
    output = capsys.readouterr()
    lines = {
        Path(line["image"]).relative_to(images).as_posix(): line for line in map(json.loads, output.out.splitlines())
    }
    assert lines["L.png"]["detections"] not in ([], lines["other/L.png"]["detections"])
    for mode in ("P", "RGB", "RGBA"):
        assert lines[f"{mode}.png"]["detections"] == lines["L.png"]["detections"]
    for name in ("broken.jpg", "absent.png"):
        assert lines[name].keys() == {"image", "error"}
        assert name in output.err
    assert len(list((tmp_path / "out").rglob("*.png.jpg"))) == 5
    assert command(*words) == 1
    assert "exists" in capsys.readouterr().err


def test_predict_saves_a_strip_longer_than_jpeg_holds(tmp_path, lively):
    strip = put(tmp_path / "strip.png", np.zeros((70_000, 16), np.uint8))
    assert command("predict", strip, "--weights", lively, "--conf 1 --save", tmp_path / "out") == 0
    with Image.open(tmp_path / "out" / "strip.png.jpg") as saved:
        assert saved.size == (15, 65_500)


def test_suppression_is_the_checkpoints_unless_it_is_named(tmp_path, data, lively, capsys):
    def count(*words):
        capsys.readouterr()
        assert command("predict", data / "images/0.png", "--conf 0 --json --device cpu --weights", *words) == 0
        return len(json.loads(capsys.readouterr().out)["detections"])

    write_checkpoint(strict := tmp_path / "strict", replace(read_checkpoint(lively), nms_iou=0.2))
    assert count(strict) == count(lively, "--nms-iou 0.2") < count(lively) == count(strict, "--nms-iou 0.7")
    with pytest.raises(SystemExit):
        count(lively, "--nms-iou 55")


def test_results_are_written_for_other_programs(tmp_path, capsys, fails):
    frame, images = np.random.default_rng(0).normal(80, 2, (200, 600)).astype(np.uint8), tmp_path / "images"
    put(images / "clean.png", frame)
    frame[20:185, 318:323] = 170
    put(images / "line" / "a.png", frame)
    put(images / "broken.png", b"")
    write_checkpoint(weights := tmp_path / "w", replace(read_checkpoint("neu-det"), classes=[*"abcde", "=划痕"]))
    yolo, coco, table = shutil.copytree(images, tmp_path / "yolo"), images / "all.json", tmp_path / "new" / "a.csv"
    words = "predict", images, "--weights", weights, "--json --times"
    assert command(*words, "--yolo", yolo, "--coco", coco, "--csv", table) == 1
    output = capsys.readouterr()
    assert re.search(r"read [\d.]+, resize [\d.]+, model [\d.]+, boxes [\d.]+$", output.err)
    (expected,) = json.loads(output.out.splitlines()[-1])["detections"]
    for dataset in map(read_dataset, (yolo, coco)):
        clean, scratched = dataset.samples
        assert (len(clean.labels), dataset.classes[scratched.labels[0]]) == (0, "=划痕")
        np.testing.assert_allclose(scratched.boxes, [expected["box"]], atol=0.02)
    assert json.loads(coco.read_text())["annotations"][0]["score"] == expected["score"]
    assert not (yolo / "broken.txt").exists()
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [(row["class"], bool(row["error"])) for row in rows] == [("", True), ("", False), ("'=划痕", False)]
    assert [float(rows[2][key]) for key in ("x1", "y1", "x2", "y2")] == expected["box"]
    for option, place in (("--yolo", yolo), ("--coco", coco), ("--csv", table)):
        fails("exists", *words, option, place)
    put(images / "clean.bmp", frame)
    fails("would both be written", *words, "--yolo", tmp_path / "other")
