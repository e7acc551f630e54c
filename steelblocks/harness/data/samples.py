"""Holding an annotation against its image."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from steelblocks.harness.data.annotation import MAX_BOXES, Annotation
from steelblocks.harness.data.dataset import Problem, Sample, digest_of
from steelblocks.harness.data.decoder import read_picture
from steelblocks.harness.data.likeness import likeness_of

_ROUNDING = 1e-3  # of a side: a box may pass the edge by this much without a report


def make_sample(path: Path, annotation: Annotation, labels: Mapping[str, int]) -> tuple[Sample | None, list[Problem]]:
    """Decodes the image, so that a damaged one is found now. Gives None where the pair cannot be trusted."""
    error = annotation.error or (
        f"it is over the limit of {MAX_BOXES:,} boxes" if len(annotation.boxes) > MAX_BOXES else ""
    )
    if error:
        return None, [Problem(annotation.path, "unreadable labels", f"{error}; {path.name} is left out")]
    try:
        picture = read_picture(path)
    except ValueError as cause:
        return None, [Problem(path, "unreadable image", f"{cause}; it is left out")]
    height, width = picture.pixels.shape[:2]
    problems = []
    stated = (1, 1) if annotation.size is None else annotation.size if min(annotation.size) > 0 else (width, height)
    edges = np.array([box.edges for box in annotation.boxes], np.float64).reshape(-1, 4) / np.tile(stated, 2)
    if annotation.size is not None and stated != (width, height):
        sizes = f"it says {stated[0]:g}×{stated[1]:g}, and {path.name} is {width}×{height}"
        if stated != (height, width):
            problems.append(Problem(annotation.path, "size differs", f"{sizes}; the boxes are scaled with the image"))
        elif picture.orientation > 4:
            edges = _turn_upright(edges, picture.orientation)
        else:
            return None, [
                Problem(annotation.path, "unreadable labels", f"{sizes}, with no EXIF rotation; it is left out")
            ]
    told = picture.orientation > 4 and width != height and annotation.size in ((width, height), (height, width))
    if picture.orientation > 1 and annotation.boxes and not told:
        detail = "its label does not show whether the EXIF turn was applied; the boxes are taken as drawn upright"
        problems.append(Problem(path, "turned image", detail))

    kept: dict[tuple[float, ...], bool] = {}
    for box, (x1, y1, x2, y2) in zip(annotation.boxes, edges.tolist(), strict=True):
        ordered = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in ordered)
        if (x1 == x2) != (y1 == y2) and min(ordered[2:]) >= 0 and max(ordered[:2]) <= 1:  # a hairline, drawn as a line
            (left, right), (top, bottom) = _widen(left, right, 1 / width), _widen(top, bottom, 1 / height)
        row = (labels[box.name], left * width, top * height, right * width, bottom * height)
        if right <= left or bottom <= top:
            problems.append(Problem(box.where, "bad box", "clipped to the image it has no area, and is left out"))
        elif row in kept:
            problems.append(Problem(box.where, "duplicate box", "it counts once"))
        else:
            kept[row] = box.crowd
            if min(ordered) < -_ROUNDING or max(ordered) > 1 + _ROUNDING:
                problems.append(Problem(box.where, "bad box", "it reaches outside the image, and is clipped"))
            if x1 > x2 or y1 > y2:
                problems.append(Problem(box.where, "bad box", "its corners are swapped, and are put in order"))
    if annotation.boxes and not kept:
        return None, [*problems, Problem(path, "unlabelled image", "none of its boxes is usable; it is left out")]
    rows = np.array(list(kept), np.float32).reshape(-1, 5)
    crowds = tuple(index for index, crowd in enumerate(kept.values()) if crowd)
    labelled = rows[:, 1:], rows[:, 0].astype(np.int64)
    digest, likeness = digest_of(picture.pixels), likeness_of(picture.pixels)
    return Sample(path, width, height, *labelled, digest, picture.white_level(), crowds, likeness), problems


def _widen(low: float, high: float, pixel: float) -> tuple[float, float]:
    return (low, high) if high > low else (min(low, 1 - pixel), min(low + pixel, 1))


def _turn_upright(edges: np.ndarray, orientation: int) -> np.ndarray:
    """For boxes drawn by a tool that ignored a quarter turn in the EXIF data. `edges` are fractions."""
    edges = edges[:, [1, 0, 3, 2]]
    if orientation in (6, 7):
        edges[:, [0, 2]] = 1 - edges[:, [2, 0]]
    if orientation in (7, 8):
        edges[:, [1, 3]] = 1 - edges[:, [3, 1]]
    return edges
