"""Boxes drawn on a picture."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from PIL import Image, ImageDraw, ImageFont

from steelblocks.harness.data.images import read_image
from steelblocks.harness.detect import Detections
from steelblocks.harness.report.console import printable
from steelblocks.harness.report.fonts import fonts_for

LEAST_SIDE = 600  # a smaller picture is enlarged, so that the captions do not hide it
LONGEST_SIDE = 65_500  # all that JPEG holds
_COLOURS = [str(colour) for name, colour in TABLEAU_COLORS.items() if name != "tab:gray"]


def draw_boxes(image: np.ndarray, pixel_max: int, found: Detections, classes: Sequence[str]) -> Image.Image:
    if image.dtype == np.uint16:
        image = (image * np.float32(255 / pixel_max)).round().clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(image).convert("RGB")
    zoom = -(-LEAST_SIDE // max(picture.size))
    picture = picture.resize((picture.width * zoom, picture.height * zoom))
    pen, unit = ImageDraw.Draw(picture), max(2, min(max(picture.size) // 500, min(picture.size) // 100))
    rows = list(zip((found.boxes * zoom).tolist(), found.scores.tolist(), found.labels.tolist(), strict=True))[::-1]
    for box, _, label in rows:
        pen.rectangle(box, outline=_COLOURS[label % len(_COLOURS)], width=unit)
    for (x, y, _, _), score, label in rows:
        text = f" {printable(classes[label])} {score:.2f} "
        font = ImageFont.truetype(fonts_for([text])[-1].fname, 7 * unit)
        width, height = font.getlength(text), 9 * unit
        x, y = max(0, min(x, picture.width - width)), y - height if y >= height else y
        pen.rectangle((x, y, x + width, y + height), fill=_COLOURS[label % len(_COLOURS)])
        pen.text((x, y + height / 2), text, "white", font, anchor="lm")
    return picture


def plan_pictures(paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Where each image's picture goes: `a/b.png` to `folder/a/b.png.jpg`, so no two meet. None may exist yet."""
    root = os.path.commonpath([os.path.abspath(path.parent) for path in paths])
    pictures = {path: folder / f"{os.path.relpath(path, root)}.jpg" for path in paths}
    for picture in pictures.values():
        if picture.exists():
            raise FileExistsError(f"{picture} exists; remove it, or save to another folder")
    return pictures


def save_picture(target: Path, source: Path, pixel_max: int, found: Detections, classes: Sequence[str]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    picture = draw_boxes(read_image(source), pixel_max, found, classes)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.save(target, quality=92, subsampling=0)
