"""The form that every data set is read into."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Problem:
    """Something that the reader corrected, left out or doubts. `where` is a file, with its line or entry if known."""

    where: Path | str
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.where}: {self.kind}: {self.detail}"


@dataclass(eq=False)
class Sample:
    """A labelled image. With no boxes, it is known to be clean.

    Attributes:
        boxes: N×4 of x1, y1, x2, y2: the boxes' outer edges, in pixels of the upright image.
        labels: N indices into the data set's classes.
        digest: A hash of the pixels.
        white_level: As `images.white_level` gives it.
    """

    path: Path
    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    digest: bytes
    white_level: int


@dataclass
class Dataset:
    """
    Attributes:
        folders: Those that were searched.
        image_count: Of the image files found, with those that were left out.
        splits: "train", "val" and "test"; any may be empty.
    """

    folders: list[Path]
    format: str
    classes: list[str]
    image_count: int
    samples: list[Sample]
    splits: dict[str, list[Sample]]
    problems: list[Problem]

    def split(self, name: str) -> list[Sample]:
        if not self.splits[name]:
            counts = ", ".join(f"{len(samples)} in {split}" for split, samples in self.splits.items())
            raise ValueError(f"the {name} split has no labelled images ({counts})")
        return self.splits[name]

    def refuse_output(self, out: Path) -> None:
        for folder in self.folders:
            if out.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{out} is inside the data set's folder {folder}, which is never written to")

    def count_boxes(self, samples: list[Sample]) -> dict[str, int]:
        labels = np.concatenate([np.empty(0, np.int64), *(sample.labels for sample in samples)])
        return dict(zip(self.classes, np.bincount(labels, minlength=len(self.classes)).tolist(), strict=True))

    def fingerprint(self) -> str:
        """Equal for data sets with the same pictures and boxes in training and validation, wherever they are kept."""
        total = hashlib.sha256(repr(self.classes).encode())
        for name in ("train", "val"):
            total.update(name.encode())
            for sample in self.splits[name]:
                total.update(sample.digest + sample.boxes.tobytes() + sample.labels.tobytes())
        return total.hexdigest()[:16]
