"""COCO: one JSON file for many images, with boxes as left, top, width and height in pixels."""

from pathlib import Path, PureWindowsPath
from typing import Any

from steelblocks.harness.data.annotation import Annotation, Labels, class_name, number
from steelblocks.harness.data.dataset import Problem
from steelblocks.harness.data.shapes import Edges, around_points, around_rectangle
from steelblocks.harness.data.splits import split_words

_OTHER_TASKS = ("captions_", "image_info_", "labels_", "panoptic_", "person_keypoints_", "stuff_")


def without_other_tasks(files: list[Path]) -> list[Path]:
    """COCO's own folder, and CVAT's, label the same images for other tasks beside `instances_*.json`."""
    folders = {path.parent for path in files if path.match("instances_*.json")}
    return [path for path in files if not (path.parent in folders and path.name.startswith(_OTHER_TASKS))]


def read_coco(path: Path, content: dict[str, Any], problems: list[Problem]) -> Labels:
    categories = _by_id(content["categories"], "categories")
    order = sorted(categories, key=lambda key: (len(key), key))
    names = {key: class_name(categories[key].get("name"), f"category {key}") for key in order}
    annotations = {}
    for key, image in _by_id(content["images"], "images").items():
        if not (isinstance(name := image.get("file_name"), str) and (file := PureWindowsPath(name)).name):
            raise ValueError(f"image {key} has no file_name")
        hints = [*reversed(file.parts), *split_words(path.stem)]
        annotations[key] = Annotation(path, [file.name], hints, subset=path.stem)
        with annotations[key].reading(f"image {key}"):
            width, height = (number(image.get(side) or 0, f"its {side}") for side in ("width", "height"))
            annotations[key].size = width, height
    # CVAT, which adds `attributes`, calls every mask a crowd. Nor is a class all crowds.
    crowded = [entry.get("iscrowd") in (1, "1") and "attributes" not in entry for entry in content["annotations"]]
    entries = list(zip(content["annotations"], crowded, strict=True))
    single = {str(entry.get("category_id")) for entry, crowd in entries if not crowd}
    for index, (entry, crowd) in enumerate(entries, 1):
        if (annotation := annotations.get(str(entry["image_id"]))) is None:
            detail = f"no image has the id {entry['image_id']!r}"
            problems.append(Problem(f"{path}: annotation {index}", "orphan label", detail))
            continue
        with annotation.reading(f"annotation {index}") as add:
            if (category := str(entry.get("category_id"))) not in names:
                raise ValueError(f"it has the unknown category {category}")
            add(names[category], _edges(entry), crowd and category in single)
    # Roboflow lists the parent of all classes as one of them.
    parents = {
        entry.get("supercategory") for entry in categories.values() if entry.get("supercategory") != entry["name"]
    }
    used = {box.name for annotation in annotations.values() for box in annotation.boxes}
    classes = [name for name in names.values() if name in used or name not in parents]
    return Labels("COCO", list(annotations.values()), classes)


def _by_id(entries: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(str(entry["id"]), entry) != entry:
            raise ValueError(f"two {what} have the id {entry['id']!r}")
    return found


def _edges(entry: dict[str, Any]) -> Edges:
    box, outlines = entry.get("bbox") or (), entry.get("segmentation")
    if not any(box) and outlines and isinstance(outlines, list):
        return around_points(point for outline in outlines for point in zip(outline[::2], outline[1::2], strict=True))
    if len(box) != 4 or (outlines and not any(box)):
        raise ValueError("its bbox is not four numbers that give a box")
    x, y, width, height = (number(value, "a value of its bbox") for value in box)
    if 0 < width < 1 and 0 < height < 1 and max(x, y) < 1:
        raise ValueError("its bbox is in fractions; expected pixels")
    attributes = entry.get("attributes")
    turned = isinstance(attributes, dict) and not isinstance(outlines, dict)  # a mask's box is of the mask as it lies
    angle = number(attributes.get("rotation") or 0, "its rotation") if turned else 0  # type: ignore[union-attr]
    return around_rectangle((x, y, x + width, y + height), angle)
