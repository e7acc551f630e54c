"""Pascal VOC: one XML file an image, with 1-based, inclusive pixel coordinates."""

import codecs
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from steelblocks.harness.data.annotation import Annotation, Box, class_name, number, read_bytes


def read_voc(path: Path) -> Annotation | None:
    """None for XML of another kind."""
    annotation = Annotation(path, [path.name])
    try:
        root = ElementTree.fromstring(read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip())
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
        if root.tag != "annotation":
            return None
        filename, folder = (PureWindowsPath(root.findtext(tag, "").strip()).name for tag in ("filename", "folder"))
        annotation.image_names.append(filename)
        annotation.hints = [folder, filename]
        width, height = (number(root.findtext(f"size/{side}") or 0, side) for side in ("width", "height"))
        annotation.size = width, height
        for index, item in enumerate(root.iter("object"), 1):
            name = class_name(item.findtext("name"), f"object {index}")
            if len(item.findall("bndbox")) != 1:
                raise ValueError(f"object {index} must have one bndbox")
            tags = ("xmin", "ymin", "xmax", "ymax")
            x1, y1, x2, y2 = (number(item.findtext(f"bndbox/{tag}"), f"{tag} of object {index}") for tag in tags)
            if max(x2, y2) <= 1 and any(0 < edge < 1 for edge in (x1, y1, x2, y2)):
                raise ValueError(f"object {index} ends at {x2:g}, {y2:g}; expected pixels, and not fractions")
            # Many tools write 0 for the image's edge.
            x1, y1 = (max(low - 1, min(low, 0)) for low in (x1, y1))
            annotation.boxes.append(Box(f"{path}: object {index}", name, (x1, y1, x2, y2)))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        annotation.error = str(error)
    return annotation
