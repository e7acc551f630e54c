"""LabelMe: one JSON file an image, with shapes as points in pixels."""

import math
from pathlib import Path, PureWindowsPath
from typing import Any

from steelblocks.harness.data.annotation import Annotation, Labels, number
from steelblocks.harness.data.shapes import Edges, around_ellipse, around_points


def read_labelme(path: Path, content: dict[str, Any]) -> Labels:
    image = PureWindowsPath(content.get("imagePath") or "")
    width, height = (number(content.get(side) or 0, side) for side in ("imageWidth", "imageHeight"))
    annotation = Annotation(path, [path.name, image.name], [*reversed(image.parts)], (width, height))
    for index, shape in enumerate(content["shapes"], 1):
        with annotation.reading(f"shape {index}") as add:
            add(shape["label"], _edges(shape))
    return Labels("LabelMe", [annotation])


def _edges(shape: dict[str, Any]) -> Edges:
    x1, y1, x2, y2 = around_points(shape["points"])
    if shape.get("shape_type") == "circle":  # its centre, and a point on it
        (x, y), radius = shape["points"][0], math.hypot(x2 - x1, y2 - y1)
        return around_ellipse(x, y, radius, radius)
    if shape.get("shape_type") == "mask":  # its first and last pixels
        return x1, y1, x2 + 1, y2 + 1
    return x1, y1, x2, y2
