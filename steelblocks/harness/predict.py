"""A checkpoint's detections in image files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data.decoder import SUFFIXES
from steelblocks.harness.data.names import find_files
from steelblocks.harness.predictor import Prediction, Predictor, Source


def list_images(places: Sequence[Path]) -> list[Path]:
    """Files as they are named, and the images under folders. A folder that cannot be listed is kept, for its error."""
    return [path for place in places for path in (_images_under(place) if os.path.isdir(place) else [place])]


def _images_under(folder: Path) -> list[Path]:
    errors = list[OSError]()
    images = [path for path in find_files([folder], errors.append) if path.suffix.lower() in SUFFIXES]
    if not images and not errors:
        raise ValueError(f"{folder}: found no images ({', '.join(SUFFIXES)})")
    return images + [Path(error.filename) for error in errors]


def predict(
    checkpoint: Checkpoint, paths: Sequence[Source], threshold: float | None, device: torch.device
) -> Iterator[Prediction]:
    """As `Predictor.stream`, for one use."""
    return Predictor(checkpoint, conf=threshold, device=device, count=len(paths)).stream(paths)
