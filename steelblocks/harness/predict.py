"""A checkpoint's detections in image files."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from steelblocks.harness import console
from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data.pairing import find_files
from steelblocks.harness.detect import Detections, Finder
from steelblocks.harness.images import SUFFIXES, fit, read_image, white_level


@dataclass
class Prediction:
    """`detections` is None if the file could not be read, and `error` then says why."""

    path: Path
    detections: Detections | None = None
    error: str = ""
    pixel_max: int = 255


def list_images(places: Sequence[Path]) -> list[Path]:
    """Files as they are named, and the images under folders."""
    paths = []
    for place in places:
        found = [path for path in find_files([place]) if path.suffix.lower() in SUFFIXES] if place.is_dir() else [place]
        if not found:
            raise ValueError(f"{place}: found no images ({', '.join(SUFFIXES)})")
        paths += found
    return paths


def pixel_max_for(checkpoint: Checkpoint, path: Path, level: int) -> int:
    """The checkpoint's, unless that would turn part of the image to plain white."""
    if level > checkpoint.pixel_max:
        known = f"the model was trained on values up to {checkpoint.pixel_max}"
        console.say(f"warning: {path}: {known}, and this image passes that; {level} is taken as white")
    return max(level, checkpoint.pixel_max)


def predict(
    checkpoint: Checkpoint, paths: Sequence[Path], threshold: float, device: torch.device
) -> Iterator[Prediction]:
    """One for each path, in order. The next batch is decoded while the model works on this one."""
    finder = Finder(checkpoint, device)

    def prepare(path: Path) -> tuple[Prediction, tuple[np.ndarray, tuple[int, int]] | None]:
        try:
            image = read_image(path)
        except ValueError as error:
            return Prediction(path, error=str(error)), None
        pixel_max = pixel_max_for(checkpoint, path, white_level(image))
        fitted = fit(image, finder.image_size, finder.channels, pixel_max)
        return Prediction(path, pixel_max=pixel_max), (fitted, (image.shape[1], image.shape[0]))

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
