"""Pascal VOC: one XML file an image, with 1-based, inclusive pixel coordinates; and what tools have added to it."""

import math
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from steelblocks.harness.data.annotation import Annotation, Labels, number
from steelblocks.harness.data.shapes import Edges, around_points, around_rectangle


def read_voc(path: Path, root: Element) -> Labels:
    filename, folder = (PureWindowsPath(root.findtext(tag, "").strip()).name for tag in ("filename", "folder"))
    width, height = (number(root.findtext(f"size/{side}") or 0, side) for side in ("width", "height"))
    annotation = Annotation(path, [path.name, filename], [folder, filename, "JPEGImages", "images"], (width, height))
    for index, item in enumerate(root.iter("object"), 1):
        if item.findtext("deleted", "").strip() != "1":
            with annotation.reading(f"object {index}") as add:
                add(item.findtext("name"), _edges(item))
    return Labels("VOC", [annotation])


def _edges(item: Element) -> Edges:
    def values(parent: str, tags: str) -> list[float]:
        return [number(item.findtext(f"{parent}/{tag}"), tag) for tag in tags.split()]

    if item.find("robndbox") is not None:  # roLabelImg's
        x, y, width, height, angle = values("robndbox", "cx cy w h angle")
        return around_rectangle((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle))
    boxes, points = item.findall("bndbox") or item.findall("segm/box"), item.findall("polygon/pt")
    if points and not boxes:  # LabelMe's XML, as `segm` is
        return around_points((point.findtext("x"), point.findtext("y")) for point in points)
    if len(boxes) != 1:
        raise ValueError("it must have one bndbox")
    x1, y1, x2, y2 = (number(boxes[0].findtext(tag), tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
    if max(x2, y2) <= 1 and any(0 < edge < 1 for edge in (x1, y1, x2, y2)):
        raise ValueError(f"it ends at {x2:g}, {y2:g}; expected pixels, and not fractions")
    x1, y1 = (max(low - 1, min(low, 0)) for low in (x1, y1))  # many tools write 0 for the image's edge
    turn = item.findtext("attributes/attribute[name='rotation']/value")  # CVAT's
    return around_rectangle((x1, y1, x2, y2), number(turn or 0, "rotation"))
