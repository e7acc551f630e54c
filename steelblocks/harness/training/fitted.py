"""A split's images, resized for a model."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
import torch

from steelblocks.harness.data import Sample
from steelblocks.harness.data.decoder import read_picture
from steelblocks.harness.data.images import rescale
from steelblocks.harness.training.augment import Labelled

CACHE_BYTES = 2**31


def _views(memory: Any, layouts: Sequence[tuple[tuple[int, ...], np.dtype]]) -> Iterator[np.ndarray]:
    start = 0
    for shape, dtype in layouts:
        yield (view := np.ndarray(shape, dtype, memory, start))
        start += view.nbytes


class FittedImages:
    """Samples' images, resized by `scale` or else to a long side of `size`.

    The first 2 GiB of them are kept in memory, and the rest are read again.
    """

    def __init__(self, samples: Sequence[Sample], size: int, channels: int, pixel_max: int, scale: float = 0) -> None:
        self.samples, self.fitting, self.scale = samples, (size, channels, pixel_max), scale
        self.kept: list[np.ndarray] = []
        self._shared: Any = None
        self._layouts: list[tuple[tuple[int, ...], np.dtype]] = []
        room, threads = CACHE_BYTES, min(8, torch.get_num_threads())
        with ThreadPoolExecutor(threads) as pool:
            while room > 0 and (rest := samples[len(self.kept) : len(self.kept) + 8 * threads]):
                images = list(pool.map(self._read, rest))
                self.kept += images
                room -= sum(image.nbytes for image in images)

    def _read(self, sample: Sample) -> np.ndarray:
        size, channels, pixel_max = self.fitting
        try:
            picture = read_picture(sample.path)
        except ValueError as error:
            raise ValueError(f"{sample.path}: {error}") from error
        scale = self.scale or size / max(picture.pixels.shape[:2])
        return rescale(picture.pixels, scale, channels, picture.white_level(pixel_max))

    def share(self) -> None:
        """Moves the kept images to shared memory. A worker that is not forked is then sent only their shapes."""
        self._shared = RawArray("B", sum(image.nbytes for image in self.kept))
        self._layouts = [(image.shape, image.dtype) for image in self.kept]
        for index, view in enumerate(_views(self._shared, self._layouts)):
            view[:], self.kept[index] = self.kept[index], view

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kept": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, kept=list(_views(state["_shared"], state["_layouts"])))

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
