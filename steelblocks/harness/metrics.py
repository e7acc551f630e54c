"""Scores of detections against true boxes. Matching and average precision are COCO's, with no cap on the boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steelblocks.harness.data import Sample
from steelblocks.harness.detect import Detections

SCORES = ("precision", "recall", "map50", "map50_95")
THRESHOLDS = np.linspace(0, 1, 1000)
IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
CONFUSION_SCORE, CONFUSION_IOU = 0.25, 0.45


@dataclass
class Metrics:
    """
    Attributes:
        summary: `SCORES` over the classes that have true boxes; the false alarms; the score `threshold` of those and
            of the precision and recall; and the same `per_class`. A figure with nothing to measure is None.
        precision_by_recall: For each class that has true boxes, at IoU 0.5 and 101 even recalls.
        f1_by_threshold: For the same classes, at IoU 0.5 and `THRESHOLDS`.
    """

    summary: dict[str, Any]
    precision_by_recall: dict[str, np.ndarray]
    f1_by_threshold: dict[str, np.ndarray]


def _overlaps(
    found: np.ndarray, true: np.ndarray, crowds: np.ndarray, least: float
) -> Iterator[tuple[int, np.ndarray]]:
    """Each found box with an IoU of `least` somewhere, and its IoU with each true one. A crowd's is the share in it."""
    true = true.astype(np.float64)
    for start in range(0, len(found), 256):
        boxes = found[start : start + 256, None].astype(np.float64)
        width, height = (
            (np.minimum(boxes[..., axis + 2], true[:, axis + 2]) - np.maximum(boxes[..., axis], true[:, axis])).clip(0)
            for axis in (0, 1)
        )
        shared, own, other = width * height, *((each[..., 2:] - each[..., :2]).prod(-1) for each in (boxes, true))
        ious = shared / np.where(crowds, own, own + other - shared)
        for row in np.flatnonzero((ious >= least).any(1)):
            yield start + int(row), ious[row]


def _crowds(sample: Sample) -> np.ndarray:
    return np.isin(np.arange(len(sample.labels)), sample.crowds)


def _match(sample: Sample, found: Detections) -> np.ndarray:
    """For each detection and each of `IOUS`: 1 for a hit, 0 for a false alarm, and -1 for one in a crowd."""
    outcomes, crowds = np.zeros((len(found.labels), len(IOUS)), np.int8), _crowds(sample)
    free, order = np.ones((len(IOUS), len(sample.labels)), bool), np.argsort(-found.scores, kind="stable")
    for rank, ious in _overlaps(found.boxes[order], sample.boxes, crowds, IOUS[0]):
        index = order[rank]
        near = np.flatnonzero((ious >= IOUS[0]) & (sample.labels == found.labels[index]))
        # Each overwrites the one before: the best of the free single boxes ends up with it, or else a crowd.
        taken = np.full(len(IOUS), -1)
        for box in near[np.lexsort((ious[near], ~crowds[near]))]:
            taken[free[:, box] & (ious[box] >= IOUS)] = box
        levels = np.flatnonzero(taken >= 0)
        free[levels, taken[levels]] = crowds[taken[levels]]
        outcomes[index, levels] = np.where(crowds[taken[levels]], -1, 1)
    return outcomes


def _curves(scores: np.ndarray, outcomes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For one class's detections, by falling score: the precision and the recall by threshold; and IoU × `RECALLS`."""
    hits, alarms = (outcomes == 1).cumsum(0).T, (outcomes == 0).cumsum(0).T
    precision, recall = hits / np.maximum(hits + alarms, 1), hits / count
    best_after = np.maximum.accumulate(np.pad(precision, ((0, 0), (0, 1)))[:, ::-1], 1)[:, ::-1]
    by_recall = np.stack([best[np.searchsorted(row, RECALLS)] for best, row in zip(best_after, recall, strict=True)])
    if not len(scores):
        return np.zeros(len(THRESHOLDS)), np.zeros(len(THRESHOLDS)), by_recall
    at = (-THRESHOLDS, -scores)
    return np.interp(*at, precision[0], left=0), np.interp(*at, recall[0], left=0), by_recall


def measure(samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]) -> Metrics:
    counts = np.bincount(np.concatenate([np.delete(s.labels, s.crowds) for s in samples]), minlength=len(classes))
    clean = np.array([not len(sample.labels) for sample in samples])
    columns = (
        np.concatenate([found.scores for found in detections]),
        np.concatenate([found.labels for found in detections]),
        np.concatenate([_match(sample, found) for sample, found in zip(samples, detections, strict=True)]),
        np.repeat(clean, [len(found.labels) for found in detections]),
    )
    order = np.argsort(-columns[0], kind="stable")
    scores, labels, outcomes, on_clean = (column[order] for column in columns)
    curves = {
        classes[label]: _curves(scores[labels == label], outcomes[labels == label], counts[label])
        for label in np.flatnonzero(counts).tolist()
    }
    f1 = {name: 2 * p * r / np.maximum(p + r, 1e-16) for name, (p, r, _) in curves.items()}
    threshold, table = CONFUSION_SCORE, {}
    if curves:
        peak = int(np.convolve(np.pad(np.mean([*f1.values()], 0), 50, "edge"), np.ones(101), "valid").argmax())
        threshold = float(THRESHOLDS[peak])
        table = {
            name: [p[peak], r[peak], by_recall[0].mean(), by_recall.mean()]
            for name, (p, r, by_recall) in curves.items()
        }

    def figures(rows: list[list[float]], chosen: np.ndarray | bool) -> dict[str, Any]:
        alarms = chosen & (outcomes[:, 0] == 0) & (scores >= threshold)
        rate = float(1000 * on_clean[alarms].sum() / clean.sum()) if clean.any() else None
        means = dict(zip(SCORES, np.mean(rows, 0).tolist(), strict=True)) if rows else dict.fromkeys(SCORES)
        return means | {"false_alarms": int(alarms.sum()), "false_alarms_per_1000_clean": rate}

    per_class = {
        name: {"boxes": int(counts[label]), **figures([table[name]] if name in table else [], labels == label)}
        for label, name in enumerate(classes)
    }
    summary = figures([*table.values()], True)
    summary |= {
        "threshold": threshold,
        "images": len(samples),
        "clean_images": int(clean.sum()),
        "per_class": per_class,
    }
    return Metrics(summary, {name: by_recall[0] for name, (_, _, by_recall) in curves.items()}, f1)


def confusion_matrix(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> np.ndarray:
    """Counts by true class (rows) and detected class. The last row holds false alarms, and the last column misses."""
    matrix = np.zeros((classes + 1, classes + 1), np.int64)
    for sample, found in zip(samples, detections, strict=True):
        sure, crowds = found.scores > CONFUSION_SCORE, _crowds(sample)
        free, true_labels = ~crowds, np.full(sure.sum(), classes)
        for index, ious in _overlaps(found.boxes[sure], sample.boxes, crowds, CONFUSION_IOU):
            if ious[taken := (ious * free).argmax()] * free[taken] > CONFUSION_IOU:
                true_labels[index], free[taken] = sample.labels[taken], False
            elif (ious[crowds] > CONFUSION_IOU).any():
                true_labels[index] = -1
        np.add.at(matrix, (true_labels, found.labels[sure]), true_labels >= 0)
        np.add.at(matrix[:, classes], sample.labels[free], 1)
    return matrix
