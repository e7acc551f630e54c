"""YOLO: one text file an image, in fractions of its size, and a YAML file that names the classes and the splits."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from steelblocks.harness.data.annotation import Annotation, Box, class_name, number, read_bytes, read_lines
from steelblocks.harness.data.dataset import Problem
from steelblocks.harness.data.names import folded
from steelblocks.harness.data.splits import SPLIT_NAMES

MAX_CLASSES = 10_000


@dataclass
class Description:
    """A data set's YAML. `classes` is empty if it gives only their `count`. `splits` holds folders and list files."""

    classes: list[str]
    count: int
    splits: dict[str, list[Path]]


def read_description(path: Path, problems: list[Problem]) -> Description | None:
    """None for YAML of another kind."""
    text = b""
    try:
        # This loader builds only strings, lists and dicts, so the classes `no` and `010` keep their names.
        content = yaml.load(text := read_bytes(path), yaml.BaseLoader)
        if not isinstance(content, dict):
            return None
        parts = sorted(key for key in content if key.lower() in SPLIT_NAMES)  # CVAT writes `Train`
        if "names" not in content and not ("nc" in content and any(isinstance(content[p], str | list) for p in parts)):
            return None
        if "kpt_shape" in content:
            raise ValueError("it describes key points, whose rows would be misread as polygons; export boxes alone")
        description = Description(*_classes(content), {})
        for key in parts:
            for entry in content[key] if isinstance(content[key], list) else [content[key]]:
                if entry in ("", "null", "~"):
                    continue
                if place := _locate(path.parent, content.get("path", ""), entry):
                    description.splits.setdefault(SPLIT_NAMES[key.lower()], []).append(place)
                else:
                    problems.append(Problem(path, "missing folder", f"{key} names {entry}, which is not there"))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        if text and not re.search(rb"names|(?m:^nc:)", text):
            return None
        undecodable = isinstance(error, yaml.reader.ReaderError)
        cause = "it is not UTF-8 text; save it as UTF-8" if undecodable else " ".join(str(error).split())
        raise ValueError(f"{path}: {cause}") from error
    return description


def _classes(content: dict[str, Any]) -> tuple[list[str], int]:
    if "names" not in content:
        if (count := number(content["nc"], "nc")) not in range(1, MAX_CLASSES + 1):
            raise ValueError(f"nc must be a whole number from 1 to {MAX_CLASSES:,}")
        return [], int(count)
    names = content["names"]
    if isinstance(names, dict):
        if names.keys() != {str(index) for index in range(len(names))}:
            raise ValueError(f"names must be numbered from 0 to {len(names) - 1}")
        names = [names[str(index)] for index in range(len(names))]
    if not isinstance(names, list):
        raise ValueError("names must list the classes")
    if number(content.get("nc", len(names)), "nc") != len(names):
        raise ValueError(f"nc is {content['nc']}, but there are {len(names)} names")
    return [class_name(name, f"class {index}") for index, name in enumerate(names)], len(names)


def _locate(home: Path, base: str, entry: str) -> Path | None:
    """Where an entry points, though it may have been written on another computer or for another working folder."""
    written = PureWindowsPath(base) / entry
    literal = home / os.path.expanduser(written.as_posix())
    parts = [part for part in written.parts if part not in ("..", written.anchor)]
    tails = [home.joinpath(*parts[start:]) for start in range(len(parts))]
    # Roboflow's `../train/images` means the folder beside the YAML, even if the folder above has one too.
    places = [literal, *tails] if base or written.anchor else [*tails[:1], literal, *tails[1:]]
    tried = chain(places, map(_in_any_case, places))
    return next((Path(os.path.normpath(place)) for place in tried if place.exists()), None)


def _in_any_case(path: Path) -> Path:
    """As Windows would find it."""
    if path.exists() or path == path.parent:
        return path
    return next(
        (other for other in _in_any_case(path.parent).glob("*") if folded(other.name) == folded(path.name)), path
    )


def labels_beside(folder: Path) -> Path:
    """`labels` in place of the last `images` in a path."""
    for parent in (folder, *folder.parents):
        if parent.name.lower() == "images":
            return parent.with_name("labels") / folder.relative_to(parent)
    return folder


def read_yolo(path: Path, classes: Sequence[str] | None) -> Annotation:
    """A row is a class and a box's centre and size, or a class and a polygon. Without `classes`, numbers are names."""
    annotation = Annotation(path, [path.name], ["images", f"depth {len(path.parts)}"], None)
    try:
        for line, text in read_lines(path):
            fields = text.partition("#")[0].split()
            if fields:
                annotation.boxes.append(Box(f"{path}:{line}", *_read_row(fields, classes, f"line {line}")))
    except ValueError as error:
        annotation.error = str(error)
    return annotation


def _read_row(fields: list[str], classes: Sequence[str] | None, line: str) -> tuple[str, Sequence[float]]:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise ValueError(f"{line} has {len(fields)} fields between spaces; expected class, x, y, width and height")
    index, *values = (number(text, f"a field of {line}") for text in fields)
    if index < 0 or not index.is_integer() or (classes is not None and index >= len(classes)):
        raise ValueError(f"{line} has the unknown class {fields[0]}")
    if max(values) > 2:
        raise ValueError(f"{line} holds {max(values):g}; expected fractions of the image's size")
    name = str(int(index)) if classes is None else classes[int(index)]
    if len(values) > 4:
        return name, (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values
    return name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
