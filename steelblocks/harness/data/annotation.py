"""What a label file says about one image, before it is held against that image."""

import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from steelblocks.harness.data.inputs import check_file

MAX_FILE_MIB = 64
MAX_BOXES = 10_000  # in one image
MALFORMED = (ValueError, TypeError, LookupError, AttributeError)  # what content of another shape raises


class Box(NamedTuple):
    where: str
    name: str
    edges: Sequence[float]  # x1, y1, x2, y2
    crowd: bool = False


@dataclass(eq=False)
class Annotation:
    """
    Attributes:
        image_names: File names that its image may have, the likeliest first. Their suffixes need not be right.
        hints: Names of folders or files that tell its image from others of that name, the surest first.
        size: The width and height that the edges are measured in, if stated. None where they are fractions.
        error: Why it cannot be used.
        subset: A name that may say which split its image is in.
    """

    path: Path
    image_names: list[str]
    hints: list[str] = field(default_factory=list)
    size: tuple[float, float] | None = (0, 0)
    boxes: list[Box] = field(default_factory=list)
    error: str = ""
    subset: str = ""

    @contextmanager
    def reading(self, part: str) -> Iterator[Callable[..., None]]:
        """Gives a function that adds a box. If the part is malformed the image is lost, rather than one defect."""

        def add(name: Any, edges: Sequence[float], crowd: bool = False) -> None:
            self.boxes.append(Box(f"{self.path}: {part}", class_name(name, "its class"), edges, crowd))

        try:
            yield add
        except MALFORMED as error:
            self.error = self.error or f"{part}: {cause_of(error)}"


@dataclass
class Labels:
    """What a file, or a whole data set, holds in one format. `splits` has each one's folders and list files."""

    format: str
    annotations: list[Annotation] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[Path]] = field(default_factory=dict)


def cause_of(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "it is not UTF-8 text; save it as UTF-8"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def read_bytes(path: Path, limit_mib: int = MAX_FILE_MIB) -> bytes:
    check_file(path, limit_mib)
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that hold something, stripped, each with its number."""
    try:
        lines = read_bytes(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(cause_of(error)) from error
    return [(index, line.strip()) for index, line in enumerate(lines, 1) if line.strip()]


def class_name(value: Any, what: str) -> str:
    name = str(value).replace("\0", "").strip()  # fixed-width exports pad with NUL
    if not isinstance(value, str | int) or not name:
        raise ValueError(f"{what} has no name")
    return unicodedata.normalize("NFC", name)


def number(value: Any, what: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{what} is missing" if value is None else f"{what} is {value!r:.40}, which is not a number")
