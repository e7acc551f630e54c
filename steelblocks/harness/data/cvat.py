"""CVAT's own XML: one file for many images, or for the frames of a video, with shapes in pixels."""

from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

from steelblocks.harness.data.annotation import Annotation, Labels, class_name, number
from steelblocks.harness.data.shapes import Edges, around_ellipse, around_points, around_rectangle


def read_cvat(path: Path, root: Element) -> Labels:
    def start(name: str, subset: str, width: str | None, height: str | None) -> Annotation:
        file, size = PurePosixPath(name), (number(width or 0, "width"), number(height or 0, "height"))
        return Annotation(path, [file.name], [subset, *reversed(file.parts)], size, subset=subset or path.stem)

    def mark(annotation: Annotation, shape: Element, name: str | None) -> None:
        with annotation.reading(f"a {shape.tag} of {annotation.image_names[0]}") as add:
            add(name, _edges(shape))

    annotations, frames = [], dict[tuple[str, str], Annotation]()
    for image in root.findall("image"):
        annotations.append(start(image.attrib["name"], image.get("subset", ""), *map(image.get, ("width", "height"))))
        for shape in image:
            if shape.tag != "tag":
                mark(annotations[-1], shape, shape.get("label"))
    size = [root.findtext(f"meta//original_size/{side}") for side in ("width", "height")]
    for track in root.findall("track"):
        for shape in track:
            key = f"frame_{shape.attrib['frame']:0>6}", track.get("subset", "")
            if shape.get("outside") != "1":
                mark(frames.setdefault(key, start(*key, *size)), shape, track.get("label"))
    declared = [label for label in root.findall("meta//labels/label") if label.findtext("type") != "tag"]
    classes = [class_name(label.findtext("name"), "a label") for label in declared]
    return Labels("CVAT", [*annotations, *frames.values()], classes)


def _edges(shape: Element) -> Edges:
    def values(names: str) -> list[float]:
        return [number(shape.get(name), name) for name in names.split()]

    angle = number(shape.get("rotation", 0), "rotation")
    if shape.tag == "box":
        x1, y1, x2, y2 = values("xtl ytl xbr ybr")
        return around_rectangle((x1, y1, x2, y2), angle)
    if shape.tag == "ellipse":
        x, y, x_radius, y_radius = values("cx cy rx ry")
        return around_ellipse(x, y, x_radius, y_radius, angle)
    if shape.tag == "mask":
        x, y, width, height = values("left top width height")
        return x, y, x + width, y + height
    return around_points(point.split(",") for point in shape.attrib["points"].split(";"))
