"""COCO: one JSON file for many images, with boxes as left, top, width and height in pixels."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from steelblocks.harness.data.annotation import Annotation, Box, class_name, number, read_bytes
from steelblocks.harness.data.dataset import Problem
from steelblocks.harness.data.splits import split_words

MAX_FILE_MIB = 2048


def read_coco(path: Path, problems: list[Problem]) -> tuple[list[str], list[Annotation]]:
    """The classes in order of their ids, and an annotation for each image. Both are empty for JSON of another kind."""
    try:
        content = json.loads(read_bytes(path, MAX_FILE_MIB))
        if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
            return _convert(path, content, problems)
    except KeyError as error:
        problems.append(Problem(path, "unreadable labels", f"an entry has no {error}"))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        problems.append(Problem(path, "unreadable labels", str(error)))
    return [], []


def _by_id(entries: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(str(entry["id"]), entry) != entry:
            raise ValueError(f"two {what} have the id {entry['id']!r}")
    return found


def _convert(path: Path, content: dict[str, Any], problems: list[Problem]) -> tuple[list[str], list[Annotation]]:
    categories = _by_id(content["categories"], "categories")
    order = sorted(categories, key=lambda key: (len(key), key))
    names = {key: class_name(categories[key].get("name"), f"category {key}") for key in order}
    annotations = {}
    for key, image in _by_id(content["images"], "images").items():
        file = PureWindowsPath(image["file_name"])
        width, height = (number(image.get(side) or 0, f"the {side} of image {key}") for side in ("width", "height"))
        hints = [*reversed(file.parts), *split_words(path.stem)]
        annotations[key] = Annotation(path, [file.name], hints, (width, height))
    for index, entry in enumerate(content["annotations"], 1):
        where, annotation = f"{path}: annotation {index}", annotations.get(str(entry["image_id"]))
        if annotation is None:
            problems.append(Problem(where, "orphan label", f"no image has the id {entry['image_id']!r}"))
        elif entry.get("iscrowd") in (1, "1"):
            problems.append(Problem(where, "crowd region", "it is not one object's box, and is left out"))
        elif (name := names.get(str(entry.get("category_id")))) is None:
            annotation.error = f"annotation {index} has the unknown category {entry.get('category_id')!r}"
        else:
            try:
                x, y, width, height = (number(value, "a value") for value in entry.get("bbox") or ())
                if 0 < width < 1 and 0 < height < 1 and max(x, y) < 1:
                    annotation.error = f"the bbox of annotation {index} is in fractions; expected pixels"
                annotation.boxes.append(Box(where, name, (x, y, x + width, y + height)))
            except (ValueError, TypeError):
                annotation.error = f"the bbox of annotation {index} is not four numbers"
    # Roboflow lists the parent of all classes as one of them.
    parents = {
        entry.get("supercategory") for entry in categories.values() if entry.get("supercategory") != entry["name"]
    }
    used = {box.name for annotation in annotations.values() for box in annotation.boxes}
    return [name for name in names.values() if name in used or name not in parents], list(annotations.values())
