"""Measures a checkpoint's INT8 ranges on a data set's training images."""

import math
from dataclasses import replace

import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data import Dataset
from steelblocks.harness.data.images import pad, stack, to_input
from steelblocks.harness.ranges import StoredRanges
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.inference.deploy import calibrate

MAX_IMAGES, MIN_IMAGES = 64, 16
PIXELS = 64 * 320**2  # in all, so larger images are fewer


def calibrated(checkpoint: Checkpoint, dataset: Dataset) -> Checkpoint:
    """With ranges from images spread evenly over the training split, and over its classes. The model is on the CPU."""
    size, channels, cpu = checkpoint.image_size, checkpoint.model.in_channels, torch.device("cpu")
    samples = sorted(dataset.without_repeats().split("train"), key=lambda sample: sample.labels[:1].tolist())
    count = min(len(samples), MAX_IMAGES, max(MIN_IMAGES, PIXELS // size**2))
    chosen = [samples[index * len(samples) // count] for index in range(count)]
    pixel_max = checkpoint.pixel_max if checkpoint.pixel_max > 255 else dataset.white_level()
    images = FittedImages(chosen, size, channels, pixel_max)
    squares = [pad(images[index], size)[0] for index in range(count)]
    parts = min(count, math.ceil(count * size**2 / 640**2))
    batches = (to_input(stack(squares[part::parts]), channels, cpu) for part in range(parts))
    ranges = calibrate(checkpoint.model, batches)
    return replace(checkpoint, ranges=StoredRanges.of(checkpoint.model, ranges))
