"""Which detections hit a true box, by COCO's rules, with no cap on the boxes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steelblocks.harness.data import Sample
from steelblocks.harness.detect import Detections, areas, shared_areas

IOUS = np.linspace(0.5, 0.95, 10)
FOUND_IOU = 0.5  # from which an operating point has found a defect


class Matches(NamedTuple):
    """A split's detections, by falling score, and its truth.

    Attributes:
        outcomes: For each detection and each of `IOUS`: 1 for a hit, 0 for a false alarm, and -1 for one in a crowd.
        found: The same, at the IoU of the operating point.
        images: The index of each detection's image.
        defects: For each image and class, the true boxes that are not crowds.
        shows: For each image and class, whether it has any true box.
    """

    scores: np.ndarray
    labels: np.ndarray
    outcomes: np.ndarray
    found: np.ndarray
    images: np.ndarray
    defects: np.ndarray
    shows: np.ndarray

    @property
    def clean(self) -> np.ndarray:
        return self.shows.sum(1) == 0


def overlaps(found: np.ndarray, true: np.ndarray, crowds: np.ndarray, least: float) -> Iterator[tuple[int, np.ndarray]]:
    """Each found box with an IoU of `least` somewhere, and its IoU with each true one. A crowd's is the share in it."""
    true = true.astype(np.float64)
    for start in range(0, len(found), 256):
        boxes = found[start : start + 256, None].astype(np.float64)
        shared, own = shared_areas(boxes, true), areas(boxes)
        ious = shared / np.where(crowds, own, own + areas(true) - shared)
        for row in np.flatnonzero((ious >= least).any(1)):
            yield start + int(row), ious[row]


def crowds_of(sample: Sample) -> np.ndarray:
    return np.isin(np.arange(len(sample.labels)), sample.crowds)


def _match(sample: Sample, found: Detections, levels: np.ndarray) -> np.ndarray:
    outcomes, crowds = np.zeros((len(found.labels), len(levels)), np.int8), crowds_of(sample)
    free, order = np.ones((len(levels), len(sample.labels)), bool), np.argsort(-found.scores, kind="stable")
    least = levels.min()
    for rank, ious in overlaps(found.boxes[order], sample.boxes, crowds, least):
        index = order[rank]
        near = np.flatnonzero((ious >= least) & (sample.labels == found.labels[index]))
        # Each overwrites the one before: the best of the free single boxes ends up with it, or else a crowd.
        taken = np.full(len(levels), -1)
        for box in near[np.lexsort((ious[near], ~crowds[near]))]:
            taken[free[:, box] & (ious[box] >= levels)] = box
        hit = np.flatnonzero(taken >= 0)
        free[hit, taken[hit]] = crowds[taken[hit]]
        outcomes[index, hit] = np.where(crowds[taken[hit]], -1, 1)
    return outcomes


def match(samples: Sequence[Sample], detections: Sequence[Detections], classes: int, iou: float = FOUND_IOU) -> Matches:
    levels = np.append(IOUS, iou)
    columns = (
        np.concatenate([found.scores for found in detections]),
        np.concatenate([found.labels for found in detections]),
        np.concatenate([_match(sample, found, levels) for sample, found in zip(samples, detections, strict=True)]),
        np.repeat(np.arange(len(samples)), [len(found.labels) for found in detections]),
    )
    order = np.argsort(-columns[0], kind="stable")
    scores, labels, outcomes, images = (column[order] for column in columns)
    defects = np.stack([np.bincount(np.delete(s.labels, s.crowds), minlength=classes) for s in samples])
    shows = np.stack([np.bincount(s.labels, minlength=classes) > 0 for s in samples])
    return Matches(scores, labels, outcomes[:, :-1], outcomes[:, -1], images, defects, shows)
