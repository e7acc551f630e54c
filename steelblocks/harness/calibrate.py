"""Measures a checkpoint's INT8 ranges on a data set's training images."""

import math
from dataclasses import replace

import numpy as np
import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data import Dataset, Sample
from steelblocks.harness.data.decoder import read_picture
from steelblocks.harness.data.images import fit, pad, rescale, stack, to_input
from steelblocks.harness.ranges import StoredRanges
from steelblocks.inference.deploy import calibrate

MAX_IMAGES, MIN_IMAGES = 64, 16
PIXELS = 64 * 320**2  # in all, so larger images are fewer


def _square(checkpoint: Checkpoint, sample: Sample, pixel_max: int) -> np.ndarray:
    """The picture as the model would see it, or as much of it round its first defect as the square holds."""
    size, channels, scale = (
        checkpoint.image_size,
        checkpoint.in_channels,
        checkpoint.scale_for(sample.width, sample.height),
    )
    try:
        picture = read_picture(sample.path)
    except ValueError as error:
        raise ValueError(f"{sample.path}: {error}") from error
    white = picture.white_level(pixel_max)
    if scale is None:
        return pad(fit(picture.pixels, size, channels, white), size)[0]
    sides, side = np.array([sample.width, sample.height]), math.ceil(size / scale)
    centre = sample.boxes[0].reshape(2, 2).mean(0) if len(sample.boxes) else sides / 2
    x, y = np.minimum(centre - side / 2, sides - side).clip(0).astype(int)
    return pad(rescale(picture.pixels[y : y + side, x : x + side], scale, channels, white)[:size, :size], size)[0]


def calibrated(checkpoint: Checkpoint, dataset: Dataset) -> Checkpoint:
    """With ranges from images spread evenly over the training split, and over its classes. The model is on the CPU."""
    size, channels, cpu = checkpoint.image_size, checkpoint.in_channels, torch.device("cpu")
    samples = sorted(dataset.without_repeats().split("train"), key=lambda sample: sample.labels[:1].tolist())
    count = min(len(samples), MAX_IMAGES, max(MIN_IMAGES, PIXELS // size**2))
    # However rare defects are, half of the images have one: INT8 would clip what the model makes of them.
    defective = [sample for sample in samples if len(sample.labels)]
    clean = samples[: len(samples) - len(defective)]
    share = min(len(defective), max(count // 2, count - len(clean), count * len(defective) // len(samples)))
    chosen = [
        group[index * len(group) // number]
        for group, number in ((clean, count - share), (defective, share))
        for index in range(number)
    ]
    pixel_max = checkpoint.pixel_max if checkpoint.pixel_max > 255 else dataset.white_level()
    squares = [_square(checkpoint, sample, pixel_max) for sample in chosen]
    parts = min(count, math.ceil(count * size**2 / 640**2))
    batches = (to_input(stack(squares[part::parts]), channels, cpu) for part in range(parts))
    ranges = calibrate(checkpoint.model, batches)
    return replace(checkpoint, ranges=StoredRanges.of(checkpoint.model, ranges))
