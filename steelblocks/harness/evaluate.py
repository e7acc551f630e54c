"""A checkpoint's detections on one split of a data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from steelblocks.harness.calibrate import calibrated
from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data import Dataset, Sample
from steelblocks.harness.data.seen import refill, unseen
from steelblocks.harness.detect import Detections
from steelblocks.harness.predictor import Predictor, Scale
from steelblocks.harness.report import console
from steelblocks.harness.scaling import doubt_about


@dataclass
class Evaluation:
    """
    Attributes:
        checkpoint: With the white level that was used.
        samples: Their labels index the checkpoint's classes.
        trained: How many of the split's images the model has learnt from. "val" and "test" leave those out.
    """

    checkpoint: Checkpoint
    samples: list[Sample]
    detections: list[Detections]
    trained: int


def detect_all(
    checkpoint: Checkpoint,
    samples: Sequence[Sample],
    device: torch.device,
    precision: str = "fp32",
    scale: Scale = None,
) -> list[Detections]:
    """All that scoring needs of each sample."""
    predictor = Predictor(checkpoint, scale=scale, precision=precision, device=device, scoring=True, count=len(samples))
    found = []
    for result in predictor.stream([sample.path for sample in samples]):
        if result.detections is None:
            raise ValueError(f"{result.path}: {result.error}")
        found.append(result.detections)
    return found


def evaluate(
    checkpoint: Checkpoint,
    dataset: Dataset,
    split: str,
    device: torch.device,
    precision: str = "fp32",
    scale: Scale = None,
) -> Evaluation:
    """Classes are matched by name, so the data set may list them in any order."""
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
    largest = max(((sample.width, sample.height) for sample in samples), key=max)
    if not (scale or checkpoint.scale) and (doubt := doubt_about(largest, checkpoint.image_size)):
        console.say(f"warning: {doubt}")
    if precision == "int8" and not checkpoint.has_ranges():
        console.say("the checkpoint has no INT8 ranges, so they are measured on the train split")
        checkpoint = calibrated(checkpoint, dataset)
    checkpoint = replace(checkpoint, pixel_max=pixel_max)
    with console.progress_bar() as bar:
        bar.add_task("scoring", total=None)
        return Evaluation(checkpoint, samples, detect_all(checkpoint, samples, device, precision, scale), trained)
