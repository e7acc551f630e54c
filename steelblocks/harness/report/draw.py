"""Boxes drawn on a picture, with captions that keep off the defects."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib.colors import TABLEAU_COLORS
from PIL import Image, ImageDraw, ImageFont

from steelblocks.harness.data import Sample
from steelblocks.harness.data.decoder import read_picture
from steelblocks.harness.detect import Detections, areas, shared_areas
from steelblocks.harness.report.fonts import fonts_for
from steelblocks.harness.report.text import printable

LEAST_SIDE = 600  # a smaller picture is enlarged, so that the captions do not hide it
LONGEST_SIDE, MAX_PIXELS = 65_500, 2**26  # all that JPEG holds, and what a viewer opens
MAX_CAPTIONS, MAX_COVERED = 1000, 0.03  # the share of any box that a caption may hide
_COLOURS = [str(colour) for name, colour in TABLEAU_COLORS.items() if name != "tab:gray"]


@functools.lru_cache
def _font(name: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(fonts_for([name])[-1].fname, size)


def _colour(label: int) -> str:
    return _COLOURS[label % len(_COLOURS)]


def _text_size(picture: Image.Image) -> int:
    return min(max(max(picture.size) // 200, 14), 28)


def _backdrop(source: Path, pixel_max: int) -> tuple[Image.Image, np.ndarray]:
    """The picture in colour, and what its boxes must be multiplied by."""
    picture = read_picture(source)
    pixels, (height, width) = picture.pixels, picture.pixels.shape[:2]
    zoom = min(-(-LEAST_SIDE // max(width, height)), LONGEST_SIDE / max(width, height))
    zoom = min(zoom, math.sqrt(MAX_PIXELS / (width * height)))
    size = max(1, round(width * zoom)), max(1, round(height * zoom))
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC)
    image = Image.fromarray(cv2.convertScaleAbs(resized, alpha=255 / picture.white_level(pixel_max))).convert("RGB")
    return image, np.tile(np.divide(size, (width, height)), 2)


def _place(box: np.ndarray, size: tuple[float, float], taken: np.ndarray, room: tuple[int, int]) -> np.ndarray | None:
    """The rectangle of that size beside the box which hides least of those `taken`, unless each hides too much."""
    (x1, y1, x2, y2), (width, height) = box, size
    corners = [(x, y) for y in (y1 - height, y2) for x in (x1, x2 - width)]
    corners += [(x, y) for y in (y1, y2 - height) for x in (x2, x1 - width)] + [(x1, y1)]
    starts = np.minimum(corners, np.subtract(room, size)).clip(0)
    places = np.hstack([starts, starts + size])
    covered = (shared_areas(places[:, None], taken) / areas(taken)).max(1).round(3)
    return places[covered.argmin()] if covered.min() <= MAX_COVERED else None


def _write(
    pen: ImageDraw.ImageDraw, place: Sequence[float], text: str, font: ImageFont.FreeTypeFont, fill: str
) -> None:
    pen.rectangle(place, fill=fill)
    pen.text((place[0], (place[1] + place[3]) / 2), text, "white", font, anchor="lm")


def _with_key(picture: Image.Image, entries: Sequence[tuple[str, str]]) -> Image.Image:
    """With a margin below that holds each text on its colour."""
    size, x, y, places = _text_size(picture), 0.0, picture.height, []
    for text, _ in entries:
        width = _font(text, size).getlength(f" {text} ")
        x, y = (0, y + 2 * size) if x and x + width > picture.width else (x, y)
        places.append((x, y + size / 4, x + width, y + 1.75 * size))
        x += width + size
    whole = picture.crop((0, 0, picture.width, y + 2 * size))
    for (text, colour), place in zip(entries, places, strict=True):
        _write(ImageDraw.Draw(whole), place, f" {text} ", _font(text, size), colour)
    return whole


def _draw(picture: Image.Image, found: Detections, classes: Sequence[str], title: str = "") -> Image.Image:
    """A caption with no room shrinks to its score or to nothing, and a key names its colour. A NaN is no score."""
    pen, size = ImageDraw.Draw(picture), _text_size(picture)
    line, unnamed = size // 7, set[int]()
    taken = boxes = found.boxes + np.array([-1, -1, 1, 1]) * (line + 1)  # the outline goes round a defect, not over it
    for box, label in zip(boxes.clip(0, np.tile(picture.size, 2) - 1)[::-1].tolist(), found.labels[::-1], strict=True):
        pen.rectangle(box, outline=_colour(label), width=line)
    for rank, (box, score, label) in enumerate(zip(boxes, found.scores.tolist(), found.labels.tolist(), strict=True)):
        name, number = printable(classes[label]), "" if math.isnan(score) else f" {score:.2f}"
        font, written = _font(name, size), ""
        for text in (f" {name}{number} ", f"{number} ")[: 1 + bool(number)] if rank < MAX_CAPTIONS else ():
            if (place := _place(box, (font.getlength(text), 1.3 * size), taken, picture.size)) is not None:
                _write(pen, place.tolist(), text, font, _colour(label))
                taken, written = np.vstack([taken, place]), text
                break
        if written != f" {name}{number} ":
            unnamed.add(label)
    entries = [(title, "black")] * bool(title) + [(printable(classes[x]), _colour(x)) for x in sorted(unnamed)]
    return _with_key(picture, entries) if entries else picture


def _save(picture: Image.Image, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.save(target, quality=92, subsampling=0)


def save_picture(target: Path, source: Path, pixel_max: int, found: Detections, classes: Sequence[str]) -> None:
    picture, gain = _backdrop(source, pixel_max)
    _save(_draw(picture, Detections(found.boxes * gain, found.scores, found.labels), classes), target)


def save_comparison(target: Path, sample: Sample, pixel_max: int, found: Detections, classes: Sequence[str]) -> None:
    """The truth to the left of what was found, or above it if the picture is wide."""
    picture, gain = _backdrop(sample.path, pixel_max)
    truth = Detections(sample.boxes * gain, np.full(len(sample.labels), np.nan), sample.labels)
    first = _draw(picture.copy(), truth, classes, "truth")
    second = _draw(picture, Detections(found.boxes * gain, found.scores, found.labels), classes, "found")
    x, y = (0, first.height) if sample.width > 1.5 * sample.height else (first.width + _text_size(picture), 0)
    both = first.crop((0, 0, x + second.width, max(first.height, y + second.height)))
    both.paste(second, (x, y))
    _save(both, target)
