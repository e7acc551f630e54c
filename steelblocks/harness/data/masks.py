"""Segmentation pictures beside VOC's folders. CVAT exports polygons and masks only there, and not in the XML."""

from pathlib import Path

import numpy as np

from steelblocks.harness.data.annotation import MAX_BOXES, Annotation, read_lines
from steelblocks.harness.data.images import read_image
from steelblocks.harness.data.shapes import around_mask

CLASSES, OBJECTS = "SegmentationClass", "SegmentationObject"
_SLACK = 2  # pixels by which a mask may pass its box


def add_masks(files: list[Path], annotations: list[Annotation]) -> None:
    """Gives a box to each object of the pictures that has none in the VOC annotations."""
    known = {annotation.path.with_suffix(""): annotation for annotation in annotations}
    for path in files:
        if CLASSES not in path.parts or path.suffix.lower() != ".png":
            continue
        folder = next(parent for parent in path.parents if parent.name == CLASSES)
        home, name = folder.parent, path.relative_to(folder)
        annotation, legend = known.get(home / "Annotations" / name.with_suffix("")), home / "labelmap.txt"
        if not annotation and legend.exists():
            annotations.append(annotation := Annotation(path, [path.stem], [*reversed(name.parent.parts)]))
        if annotation and (legend.exists() or not annotation.boxes):  # VOC's own masks have none, and repeat its boxes
            _add_objects(annotation, path, home / OBJECTS / name, legend)


def _add_objects(annotation: Annotation, class_file: Path, object_file: Path, legend: Path) -> None:
    with annotation.reading(f"the mask {class_file.name}") as add:
        if not (marks := _colours(class_file)).any():
            return
        if not legend.exists():
            raise ValueError(f"there is no {legend.name} to name its colours")
        rows = [text.split(":") for _, text in read_lines(legend) if text[0] != "#"]
        names = {int.from_bytes(map(int, colour.split(",")), "big"): name for name, colour, *_ in rows if colour}
        if object_file.exists():
            marks |= (_colours(object_file) << 24) * (marks > 0)
        if len(found := np.unique(marks[marks > 0])) > MAX_BOXES:
            raise ValueError(f"it is over the limit of {MAX_BOXES:,} boxes")
        drawn = list(annotation.boxes)
        for mark in found.tolist():
            name, edges = names.get(mark % 2**24), around_mask(marks == mark)
            if not any(b.name == name and max(np.subtract(b.edges, edges) * (1, 1, -1, -1)) <= _SLACK for b in drawn):
                add(name, edges)


def _colours(path: Path) -> np.ndarray:
    """Each pixel's as one number."""
    return (np.atleast_3d(read_image(path)) * np.array([2**16, 2**8, 1], np.int64)).sum(2)
