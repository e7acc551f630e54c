"""Predictions as files for other programs: COCO JSON, YOLO text and CSV. None replaces a file."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from steelblocks.harness.data.names import folded
from steelblocks.harness.detect import Detections
from steelblocks.harness.files import write_atomically
from steelblocks.harness.predictor import Prediction
from steelblocks.harness.report.text import printable

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    r"\s*([-=+@＝＋－＠'].*|true|false|#.*[!?]|#n/a|(?=.*\d)([\d\s.,:/%$€£()+e-]|[ap]m"
    r"|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}(?![a-z]))+)\s*",
    re.IGNORECASE,
)


def refuse_existing(targets: Iterable[Path | None]) -> None:
    for target in targets:
        if target and os.path.lexists(target):
            raise FileExistsError(f"{target} exists; remove it, or write to another place")


def relative_names(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each image's path from the nearest folder that holds them all."""
    root = os.path.commonpath([os.path.abspath(path.parent) for path in paths])
    return {path: Path(os.path.relpath(path, root)) for path in paths}


def plan_pictures(paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each image's picture goes: `a/b.png` to `folder/a/b.png.jpg`, so no two meet."""
    pictures = {path: folder / f"{name}.jpg" for path, name in relative_names(paths).items()}
    refuse_existing(pictures.values())
    return pictures


def plan_labels(paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each image's YOLO text goes: `a/b.png` to `folder/a/b.txt`."""
    labels, owners = {}, {"classes.txt": "the list of classes"}
    for path, name in relative_names(paths).items():
        labels[path] = folder / (label := f"{os.path.splitext(name)[0]}.txt")
        if (owner := owners.setdefault(folded(label), str(name))) != str(name):
            raise ValueError(f"{owner} and {name} would both be written to {labels[path]}; rename one")
    refuse_existing([*labels.values(), folder / "classes.txt"])
    return labels


def rows_of(found: Detections) -> Iterator[tuple[int, float, list[float]]]:
    """Each one's label, score and box, with the digits that mean something."""
    scores, boxes = found.scores.astype(float).round(5), found.boxes.round(2)
    return zip(found.labels.tolist(), scores.tolist(), boxes.tolist(), strict=True)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())


def write_yolo(folder: Path, labels: dict[Path, Path], results: Sequence[Prediction], classes: Sequence[str]) -> None:
    """An image with nothing found gets an empty file, and one that could not be read gets none."""
    _write(folder / "classes.txt", "".join(f"{printable(name)}\n" for name in classes))
    for result in results:
        if result.path and (found := result.detections):
            starts, ends = found.boxes[:, :2] / result.size, found.boxes[:, 2:] / result.size
            rows = zip(found.labels, np.hstack([(starts + ends) / 2, ends - starts]), strict=True)
            labels[result.path].parent.mkdir(parents=True, exist_ok=True)
            lines = (f"{label} {' '.join(f'{x:.8f}' for x in box)}\n" for label, box in rows)
            labels[result.path].write_text("".join(lines))


def write_coco(path: Path, results: Sequence[Prediction], classes: Sequence[str]) -> None:
    """A whole data set, whose annotations also have a `score`. An image that could not be read is not in it."""
    names = relative_names([result.path for result in results if result.path])
    images, annotations = list[dict[str, object]](), list[dict[str, object]]()
    for result in results:
        if result.path and (found := result.detections):
            name, (width, height) = names[result.path].as_posix(), result.size
            images.append({"id": len(images) + 1, "file_name": name, "width": width, "height": height})
            for label, score, (x1, y1, x2, y2) in rows_of(found):
                ids = {"id": len(annotations) + 1, "image_id": len(images), "category_id": label + 1}
                box = [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]
                annotations.append(
                    {**ids, "bbox": box, "area": round(box[2] * box[3], 2), "iscrowd": 0, "score": score}
                )
    categories = [{"id": number, "name": name} for number, name in enumerate(classes, 1)]
    content = {"info": {}, "licenses": [], "images": images, "categories": categories, "annotations": annotations}
    _write(path, json.dumps(content) + "\n")


def _as_text(value: object) -> str:
    text = printable(value)
    return f"'{text}" if _NOT_TEXT.fullmatch(text) else text


def write_csv(path: Path, results: Sequence[Prediction], classes: Sequence[str]) -> None:
    """A row for each box, and one for each image that has none or could not be read."""
    content, names = io.StringIO(), [*map(_as_text, classes)]
    table = csv.writer(content, quoting=csv.QUOTE_NONNUMERIC)  # so that no other separator splits a name either
    content.write("image,class,score,x1,y1,x2,y2,error\r\n")
    for result in results:
        rows = [(names[x], score, *box) for x, score, box in rows_of(result.detections)] if result.detections else []
        table.writerows((_as_text(result.path), *row, _as_text(result.error)) for row in rows or [("",) * 6])
    text = content.getvalue()
    _write(path, text if text.isascii() else f"\ufeff{text}")  # without the mark, Excel does not read UTF-8
