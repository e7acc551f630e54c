"""The form that every data set is read into."""

import hashlib
import os
from dataclasses import dataclass, replace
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


def digest_of(image: np.ndarray) -> bytes:
    return hashlib.sha256(image.data).digest() + str(image.shape).encode()


def key_of(digest: bytes) -> str:
    """As a checkpoint stores it."""
    return digest[:8].hex()


@dataclass(eq=False)
class Sample:
    """A labelled image. With no boxes, it is known to be clean.

    Attributes:
        boxes: N×4 of x1, y1, x2, y2: the boxes' outer edges, in pixels of the upright image.
        labels: N indices into the data set's classes.
        digest: A hash of the pixels.
        white_level: As `Picture.white_level` gives it for this image alone.
        crowds: The indices of boxes that hold many objects. They are trained on, and are ignored in scoring.
        likeness: As `likeness_of` gives it.
    """

    path: Path
    width: int
    height: int
    boxes: np.ndarray
    labels: np.ndarray
    digest: bytes
    white_level: int
    crowds: tuple[int, ...] = ()
    likeness: bytes = b""


@dataclass
class Dataset:
    """
    Attributes:
        folders: Those that were searched.
        image_count: Of the image files found, with those that were left out.
        splits: "train", "val" and "test"; any may be empty. Training has a sample as often as its list does.
        dealt: The splits that the reader chose itself, which move when images are added.
    """

    folders: list[Path]
    format: str
    classes: list[str]
    image_count: int
    samples: list[Sample]
    splits: dict[str, list[Sample]]
    problems: list[Problem]
    dealt: tuple[str, ...] = ()

    @property
    def root(self) -> Path:
        return Path(os.path.commonpath(self.folders))

    def white_level(self, stored: int = 255) -> int:
        """The sensor's: the highest of the 16-bit images', but for a stray few. 255 if there are none.

        Args:
            stored: That of the weights to fine-tune. It stands if these images are only a dimmer batch.
        """
        levels = sorted(sample.white_level for sample in self.samples if sample.white_level > 255)
        strays = (len(levels) > 2) + len(levels) // 200
        level = levels[-1 - strays] if levels else stored
        return stored if stored // 4 <= level <= stored else level

    def without_repeats(self) -> "Dataset":
        """As the runs of release 0.1 trained on it."""
        return replace(self, splits={name: list(dict.fromkeys(samples)) for name, samples in self.splits.items()})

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
