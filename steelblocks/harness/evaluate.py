"""A checkpoint's scores on one split of a data set."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steelblocks.harness.calibrate import calibrated
from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data import Dataset
from steelblocks.harness.data.seen import refill, unseen
from steelblocks.harness.detect import Detections, Finder
from steelblocks.harness.metrics import confusion_matrix, measure
from steelblocks.harness.report import console
from steelblocks.harness.training.fitted import FittedImages


def detect_all(finder: Finder, images: FittedImages) -> list[Detections]:
    found = []
    for start in range(0, len(images), finder.batch_size):
        samples = images.samples[start : start + finder.batch_size]
        fitted = [images[start + offset] for offset in range(len(samples))]
        found += finder(fitted, [(sample.width, sample.height) for sample in samples], 0.001, every_class=True)
    return found


def evaluate(
    checkpoint: Checkpoint,
    dataset: Dataset,
    split: str,
    device: torch.device,
    plots: Path | None = None,
    precision: str = "fp32",
) -> dict[str, Any]:
    """Gives `Metrics.summary`, and the count of any `trained_images` in the split, which "val" and "test" leave out.

    Classes are matched by name, so the data set may list them in any order.
    """
    samples = dataset.samples if split == "all" else dataset.without_repeats().split(split)
    fresh = unseen(samples, checkpoint.trained_on)
    trained = len(samples) - len(fresh)
    if trained and split != "train":
        fate = "they raise the scores" if split == "all" else "they are left out"
        console.say(f"warning: the model was trained on {trained} of these {len(samples)} images; {fate}")
    if split in ("val", "test") and not (samples := fresh):
        if not (samples := unseen(refill(dataset, checkpoint.trained_on)[split], checkpoint.trained_on)):
            raise ValueError(
                f"the model was trained on every image of the {split} split; --split all scores them anyway"
            )
        console.say("the split has moved since, so images that it was not trained on take their place")
    labels = {name: label for label, name in enumerate(checkpoint.classes)}
    for name, count in dataset.count_boxes(samples).items():
        if count and name not in labels:
            raise ValueError(f"the data has the class {name!r}, and the model only {checkpoint.classes!r:.300}")
    renumbered = np.array([labels.get(name, -1) for name in dataset.classes], np.int64)
    samples = [replace(sample, labels=renumbered[sample.labels]) for sample in samples]
    pixel_max = checkpoint.pixel_max if checkpoint.pixel_max > 255 else dataset.white_level()
    if any(sample.white_level > 255 for sample in samples):
        console.say(f"{pixel_max} is taken as white in 16-bit images; --white-level names another value")
    console.say(f"scoring {len(samples)} of {len(dataset.samples)} labelled images (--split {split})")
    if precision == "int8" and not checkpoint.has_ranges():
        console.say("the checkpoint has no INT8 ranges, so they are measured on the train split")
        checkpoint = calibrated(checkpoint, dataset)
    with console.progress_bar() as bar:
        bar.add_task("scoring", total=None)
        images = FittedImages(samples, checkpoint.image_size, checkpoint.model.in_channels, pixel_max)
        found = detect_all(Finder(checkpoint, device, precision), images)
        metrics = measure(samples, found, checkpoint.classes)
    if plots:
        from steelblocks.harness.report.plots import plot_scores  # matplotlib is slow to import

        plots.mkdir(parents=True, exist_ok=True)
        plot_scores(plots, metrics, confusion_matrix(samples, found, len(checkpoint.classes)))
    return metrics.summary | ({"trained_images": trained} if trained else {})
