"""What a label file says about one image, before it is held against that image."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

MAX_FILE_MIB = 64
MAX_BOXES = 10_000  # in one image


class Box(NamedTuple):
    where: str
    name: str
    edges: Sequence[float]  # x1, y1, x2, y2


@dataclass(eq=False)
class Annotation:
    """
    Attributes:
        image_names: File names that its image may have, the likeliest first. Their suffixes need not be right.
        hints: Names of folders or files that tell its image from others of that name, the surest first.
        size: The width and height that the edges are measured in, if stated. None where they are fractions.
        error: Why it cannot be used.
    """

    path: Path
    image_names: list[str]
    hints: list[str] = field(default_factory=list)
    size: tuple[float, float] | None = (0, 0)
    boxes: list[Box] = field(default_factory=list)
    error: str = ""


def read_bytes(path: Path, limit_mib: int = MAX_FILE_MIB) -> bytes:
    try:
        if path.stat().st_size > limit_mib * 2**20:
            raise ValueError(f"the file is over the limit of {limit_mib} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that hold something, stripped, each with its number."""
    try:
        lines = read_bytes(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from error
    return [(index, line.strip()) for index, line in enumerate(lines, 1) if line.strip()]


def class_name(value: Any, what: str) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"{what} has no name")
    return unicodedata.normalize("NFC", str(value).strip())


def number(value: Any, what: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{what} is missing" if value is None else f"{what} is {value!r:.40}, which is not a number")
