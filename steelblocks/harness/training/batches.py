"""Training batches. Each is a function of the seed, the epoch and the images' indices, and of nothing else.

That makes a resumed run, and a run over any number of processes or workers, see the same pictures.
"""

import multiprocessing
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from steelblocks.harness.data.images import stack
from steelblocks.harness.training.augment import Labelled, augment, mix
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.harness.training.recipe import Recipe
from steelblocks.harness.training.windows import Slot, cut_window, epoch_slots, picture_size


class Batch(NamedTuple):
    """One process's share of a batch of `total` images. `boxes` is N×6: x1, y1, x2, y2, label, image's position."""

    pixels: Tensor
    boxes: Tensor
    total: int


class TrainingBatches(Dataset):
    """Item i is the i-th batch of the whole run."""

    def __init__(self, images: FittedImages, recipe: Recipe, rank: int = 0, processes: int = 1) -> None:
        self.images, self.recipe, self.rank, self.processes = images, recipe, rank, processes
        self.size, self.slots = picture_size(images.samples, recipe), epoch_slots(images.samples, recipe)
        self.per_epoch = -(-len(self.slots) // recipe.batch_size)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def indices(self, number: int) -> list[int]:
        """The slots of a batch. An epoch's last is filled up if it has fewer than there are processes."""
        epoch, position = divmod(number, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.recipe.seed, epoch, 0]).permutation(len(self.slots))
        start = position * self.recipe.batch_size
        end = max(min(start + self.recipe.batch_size, len(self.slots)), start + self.processes)
        return self._order.take(range(start, end), mode="wrap").tolist()

    def picture(self, epoch: int, index: int) -> Labelled:
        recipe, rng = self.recipe, np.random.default_rng([self.recipe.seed, epoch, index + 1])
        combining = epoch < recipe.epochs - recipe.mosaic_off_epochs

        def around(first: int) -> Labelled:
            joined = rng.random() < recipe.mosaic and combining
            others = rng.integers(len(self.slots), size=3).tolist() if joined else []
            slots = [self.slots[each] for each in (first, *others)]
            if recipe.image_scale:
                return self._window(slots, rng)
            return augment([self.images.labelled(slot.image) for slot in slots], self.size, recipe, rng)

        picture = around(index)
        if rng.random() < recipe.mixup and combining:
            return mix(picture, around(int(rng.integers(len(self.slots)))), rng)
        return picture

    def _window(self, slots: list[Slot], rng: np.random.Generator) -> Labelled:
        """The zoom and the transposition are drawn first, so that what is cut from a frame fills the picture."""
        zoom, transposed = 1 + rng.uniform(-self.recipe.scale, self.recipe.scale), rng.random() < self.recipe.transpose
        size = self.size[::-1] if transposed else self.size
        tiles = [cut_window(self.images.labelled(slot.image), size, zoom, slot.aimed, rng) for slot in slots]
        return augment(tiles, size, replace(self.recipe, scale=0, transpose=float(transposed)), rng)

    def __getitem__(self, number: int) -> Batch:
        indices = self.indices(number)
        pictures = [self.picture(number // self.per_epoch, index) for index in indices[self.rank :: self.processes]]
        boxes = np.concatenate([rows for _, rows in pictures])
        positions = np.repeat(np.arange(len(pictures), dtype=np.float32), [len(rows) for _, rows in pictures])
        pixels = stack([image for image, _ in pictures])
        return Batch(pixels, torch.from_numpy(np.column_stack([boxes, positions])), len(indices))

    def some(self, pictures: int) -> Iterator[Batch]:
        """The last epoch's first whole batches, which have up to this many pictures, or one batch."""
        first = (self.recipe.epochs - 1) * self.per_epoch
        return (self[first + n] for n in range(max(1, min(pictures, len(self.slots)) // self.recipe.batch_size)))

    def stream(self, first_epoch: int, workers: int, pinned: bool) -> Generator[Batch, None, None]:
        """Every batch to the end of the run, so that workers prepare the next epoch during validation."""
        numbers = range(first_epoch * self.per_epoch, self.recipe.epochs * self.per_epoch)
        if workers and multiprocessing.get_start_method() != "fork":
            self.images.share()
        threads = cv2.getNumThreads()
        _one_thread()
        try:
            options = {"num_workers": workers, "pin_memory": pinned, "worker_init_fn": _one_thread}
            unused = torch.Generator()  # or the loader would draw from torch's own, which a model's dropout uses
            yield from DataLoader(self, batch_size=None, sampler=numbers, generator=unused, **options)  # type: ignore[arg-type]
        finally:
            cv2.setNumThreads(threads)


def _one_thread(worker: int = 0) -> None:
    """OpenCV's threads would only fight torch's, or other workers', for the cores."""
    cv2.setNumThreads(0)
