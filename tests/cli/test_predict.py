import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from steelblocks.harness.checkpoint import read_checkpoint, write_checkpoint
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
