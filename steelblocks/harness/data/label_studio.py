"""Label Studio's JSON and JSON-MIN: a list of tasks, with regions in hundredths of the image's size."""

import io
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from steelblocks.harness.data.annotation import Annotation, Labels, number
from steelblocks.harness.data.decoder import MAX_PIXELS, SUFFIXES
from steelblocks.harness.data.shapes import Edges, around_ellipse, around_mask, around_points, around_rectangle


def read_label_studio(path: Path, tasks: list[dict[str, Any]]) -> Labels:
    annotations = []
    for task in tasks:
        # An address may end in a signature, or have the path in its query: `/data/local-files/?d=coil/1.png`.
        pieces = [piece for value in task.get("data", task).values() for piece in re.split(r"\?d=|\?", str(value))]
        address = next((piece for piece in pieces if piece.lower().endswith(SUFFIXES)), "")
        *folders, name = re.split(r"[/\\]|%2F|%5C", address)
        for regions in _answers(task) if address else ():
            annotation = Annotation(path, [name], [*map(unquote, reversed(folders))], subset=path.stem)
            annotations.append(annotation)
            for index, region in enumerate(regions, 1):
                with annotation.reading(f"region {index} of {name}") as add:
                    width, height = (number(region.get(f"original_{side}", 1), side) for side in ("width", "height"))
                    annotation.size = (width, height) if "original_width" in region else None
                    names = [label for key, labels in region.items() if key.endswith("labels") for label in labels]
                    for label in names or [None]:
                        add(label, _edges(region, width, height))
    return Labels("Label Studio", annotations)


def _answers(task: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """The regions that each person drew. A skipped task has no answer, and a model's prediction is none."""
    if "data" in task:
        given = [answer for answer in task["annotations"] if not answer.get("was_cancelled")]
        answers = []
        for answer in [answer for answer in given if answer.get("ground_truth")] or given:
            regions: dict[Any, dict[str, Any]] = {}  # a shape and its label may be two results with one id
            for index, result in enumerate(answer["result"]):
                regions.setdefault(result.get("id", index), {}).update(result | result.get("value", {}))
            answers.append([*regions.values()])
    else:
        values = [item for value in task.values() if isinstance(value, list) for item in value]
        answers = [[item for item in values if isinstance(item, dict)]] if task.get("annotation_id") else []
    return [[item for item in answer if item.keys() & {"x", "points", "rle", "vertices"}] for answer in answers]


def _edges(region: dict[str, Any], width: float, height: float) -> Edges:
    def pixels(across: Any, down: Any) -> tuple[float, float]:
        return number(across, "a value") * width / 100, number(down, "a value") * height / 100

    if "rle" in region:
        return around_mask(_brush_mask(region["rle"], int(width), int(height)))
    if "points" in region:
        return around_points(pixels(*point) for point in region["points"])
    (x, y), angle = pixels(region["x"], region["y"]), number(region.get("rotation") or 0, "rotation")
    if "radiusX" in region:
        return around_ellipse(x, y, *pixels(region["radiusX"], region["radiusY"]), angle)
    if "height" not in region:
        return around_points([(x, y)])
    across, down = pixels(region["width"], region["height"])
    return around_rectangle((x, y, x + across, y + down), angle, pivot=(x, y))


def _brush_mask(code: list[int], width: int, height: int) -> np.ndarray:
    """RGBA values as a stream of bits: a header, then runs that repeat one value or list several."""
    bits = io.StringIO("".join(f"{byte:08b}" for byte in code))

    def read(count: int) -> int:
        return int(bits.read(count), 2)

    total, value_bits, length_bits = read(32), read(5) + 1, [read(4) + 1 for _ in range(4)]
    if total != 4 * width * height or total > 4 * MAX_PIXELS:
        raise ValueError("its mask is not of the image's size")
    painted, start = np.zeros(total, bool), 0
    while start < total:
        repeats, length = read(1), read(length_bits[read(2)]) + 1
        painted[start : start + length] = read(value_bits) if repeats else [read(value_bits) for _ in range(length)]
        start += length
    return painted[3::4].reshape(height, width)
