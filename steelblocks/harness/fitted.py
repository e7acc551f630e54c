"""A split's images, resized for a model."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from steelblocks.harness.augment import Labelled
from steelblocks.harness.data import Sample
from steelblocks.harness.images import fit, read_image

CACHE_BYTES = 2**31


class FittedImages:
    """Samples' images at the model's size. The first 2 GiB of them are kept in memory, and the rest are read again."""

    def __init__(self, samples: Sequence[Sample], size: int, channels: int, pixel_max: int) -> None:
        self.samples, self.fitting = samples, (size, channels, pixel_max)
        self.kept: list[np.ndarray] = []
        room, threads = CACHE_BYTES, min(8, torch.get_num_threads())
        with ThreadPoolExecutor(threads) as pool:
            while room > 0 and (rest := samples[len(self.kept) : len(self.kept) + 8 * threads]):
                images = list(pool.map(self._read, rest))
                self.kept += images
                room -= sum(image.nbytes for image in images)

    def _read(self, sample: Sample) -> np.ndarray:
        try:
            return fit(read_image(sample.path), *self.fitting)
        except ValueError as error:
            raise ValueError(f"{sample.path}: {error}") from error

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.kept[index] if index < len(self.kept) else self._read(self.samples[index])

    def labelled(self, index: int) -> Labelled:
        image, sample = self[index], self.samples[index]
        boxes = np.empty((len(sample.labels), 5), np.float32)
        boxes[:, :4] = sample.boxes * ((image.shape[1] / sample.width, image.shape[0] / sample.height) * 2)
        boxes[:, 4] = sample.labels
        return image, boxes
