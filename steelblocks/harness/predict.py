"""A checkpoint's detections in image files."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data.decoder import SUFFIXES, read_picture
from steelblocks.harness.data.images import fit
from steelblocks.harness.data.names import find_files
from steelblocks.harness.detect import Detections, Finder


@dataclass
class Prediction:
    """`detections` is None if the file could not be read, and `error` then says why.

    `pixel_max` was taken as white. It is `guessed` if neither the file nor the checkpoint gave it.
    """

    path: Path
    detections: Detections | None = None
    error: str = ""
    pixel_max: int = 255
    guessed: bool = False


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
    checkpoint: Checkpoint, paths: Sequence[Path], threshold: float, device: torch.device, precision: str = "fp32"
) -> Iterator[Prediction]:
    """One for each path, in order. The next batch is decoded while the model works on this one."""
    finder = Finder(checkpoint, device, precision, len(paths))

    def prepare(path: Path) -> tuple[Prediction, tuple[np.ndarray, tuple[int, int]] | None]:
        try:
            picture = read_picture(path)
            white, (height, width) = picture.white_level(checkpoint.pixel_max), picture.pixels.shape[:2]
            fitted = fit(picture.pixels, finder.image_size, finder.channels, white)
        except ValueError as error:
            return Prediction(path, error=str(error)), None
        except (MemoryError, cv2.error):
            return Prediction(path, error="there is not enough memory for it"), None
        guessed = not picture.stated_white and white != checkpoint.pixel_max
        return Prediction(path, pixel_max=white, guessed=guessed), (fitted, (width, height))

    step = finder.batch_size
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        coming = pool.map(prepare, paths[:step])
        for start in range(step, len(paths) + step, step):
            batch, coming = list(coming), pool.map(prepare, paths[start : start + step])
            if ready := [(prediction, *loaded) for prediction, loaded in batch if loaded]:
                predictions, images, sizes = zip(*ready, strict=True)
                for prediction, found in zip(predictions, finder(images, sizes, threshold, False), strict=True):
                    prediction.detections = found
            yield from (prediction for prediction, _ in batch)
