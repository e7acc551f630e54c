"""Scores of detections against true boxes: COCO's average precision, and what an operating point finds and misses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steelblocks.harness.checkpoint import USUAL_THRESHOLD
from steelblocks.harness.data import Sample
from steelblocks.harness.detect import Detections
from steelblocks.harness.matching import FOUND_IOU, Matches, crowds_of, match, overlaps

SCORES = ("precision", "recall", "map50", "map50_95")
THRESHOLDS, RECALLS = np.linspace(0, 1, 1000), np.linspace(0, 1, 101)
CONFUSION_SCORE, CONFUSION_IOU = 0.25, 0.45
_Z = 1.96  # for 95%


class WrongImage(NamedTuple):
    """`fault` is "passed" if it has defects and nothing was found, "flagged" if it is clean, and otherwise "boxes"."""

    position: int
    fault: str
    missed: int
    false_alarms: int


@dataclass
class Metrics:
    """
    Attributes:
        summary: `SCORES` over the classes that have true boxes; the score `threshold` of the precision and recall; the
            figures at the operating point; and the same `per_class`. A figure with nothing to measure is None.
        precision_by_recall: For each class that has true boxes, at IoU 0.5 and 101 even recalls.
        f1_by_threshold: For the same classes, at IoU 0.5 and `THRESHOLDS`.
        wrong: At the operating point, the worst first.
    """

    summary: dict[str, Any]
    precision_by_recall: dict[str, np.ndarray]
    f1_by_threshold: dict[str, np.ndarray]
    wrong: list[WrongImage]


def _rate(name: str, count: int, total: int, unit: int = 1) -> dict[str, Any]:
    """With Wilson's 95% interval, which holds for few trials, and where all or none of them count."""
    if not total:
        return {name: None, f"{name}_interval": None}
    middle, margin = count + _Z**2 / 2, _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    ends = [unit * round((middle + sign * margin) / (total + _Z**2), 9) + 0.0 for sign in (-1, 1)]
    return {name: float(unit * count / total), f"{name}_interval": [*map(float, ends)]}


def _operating_point(matches: Matches, passed: np.ndarray, labels: slice) -> dict[str, Any]:
    """For the detections that have `passed`, against the truth of the classes in `labels`."""
    outcomes, defective, clean = matches.found[passed], matches.shows[:, labels].any(1), matches.clean
    flagged = np.bincount(matches.images[passed], minlength=len(clean)) > 0
    return {
        **_rate("defect_recall", (outcomes == 1).sum(), matches.defects[:, labels].sum()),
        **_rate("frame_recall", flagged[defective].sum(), defective.sum()),
        "false_alarms": int((outcomes == 0).sum()),
        **_rate("false_alarms_per_1000_clean", flagged[clean].sum(), clean.sum(), 1000),
    }


def _wrong_images(matches: Matches, passed: np.ndarray) -> list[WrongImage]:
    clean, outcomes = matches.clean, matches.found
    found, hits, alarms = (
        np.bincount(matches.images[passed & kind], minlength=len(clean))
        for kind in (True, outcomes == 1, outcomes == 0)
    )
    missed = matches.defects.sum(1) - hits
    faults = np.where(clean, 1, np.where(found, 2, 0))
    return [
        WrongImage(int(image), ("passed", "flagged", "boxes")[faults[image]], int(missed[image]), int(alarms[image]))
        for image in np.lexsort((-missed - alarms, faults))
        if missed[image] or alarms[image]
    ]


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


def measure(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    classes: Sequence[str],
    thresholds: Sequence[float] | None = None,
    iou: float = FOUND_IOU,
) -> Metrics:
    """The operating point is the score that each class must pass, and the `iou` from which a defect is found."""
    matches, thresholds = match(samples, detections, len(classes), iou), thresholds or [USUAL_THRESHOLD] * len(classes)
    scores, labels, outcomes, counts = matches.scores, matches.labels, matches.outcomes, matches.defects.sum(0)
    passed = scores > np.array(thresholds, scores.dtype)[labels]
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

    def means(rows: list[list[float]]) -> dict[str, Any]:
        return dict(zip(SCORES, np.mean(rows, 0).tolist(), strict=True)) if rows else dict.fromkeys(SCORES)

    per_class = {
        name: {
            "boxes": int(counts[label]),
            **means([table[name]] if name in table else []),
            "conf": thresholds[label],
            **_operating_point(matches, passed & (labels == label), slice(label, label + 1)),
        }
        for label, name in enumerate(classes)
    }
    summary = {
        **means([*table.values()]),
        "threshold": threshold,
        **_operating_point(matches, passed, slice(None)),
        "images": len(samples),
        "clean_images": int(matches.clean.sum()),
        "per_class": per_class,
    }
    precisions = {name: by_recall[0] for name, (_, _, by_recall) in curves.items()}
    return Metrics(summary, precisions, f1, _wrong_images(matches, passed))


def confusion_matrix(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> np.ndarray:
    """Counts by true class (rows) and detected class. The last row holds false alarms, and the last column misses."""
    matrix = np.zeros((classes + 1, classes + 1), np.int64)
    for sample, found in zip(samples, detections, strict=True):
        sure, crowds = found.scores > CONFUSION_SCORE, crowds_of(sample)
        free, true_labels = ~crowds, np.full(sure.sum(), classes)
        for index, ious in overlaps(found.boxes[sure], sample.boxes, crowds, CONFUSION_IOU):
            if ious[taken := (ious * free).argmax()] * free[taken] > CONFUSION_IOU:
                true_labels[index], free[taken] = sample.labels[taken], False
            elif (ious[crowds] > CONFUSION_IOU).any():
                true_labels[index] = -1
        np.add.at(matrix, (true_labels, found.labels[sure]), true_labels >= 0)
        np.add.at(matrix[:, classes], sample.labels[free], 1)
    return matrix
