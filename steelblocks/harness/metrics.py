"""Scores of detections against true boxes. Matching and average precision are pycocotools'."""

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from steelblocks.harness.data import Sample
from steelblocks.harness.detect import Detections

SCORES = ("precision", "recall", "map50", "map50_95")
THRESHOLDS = np.linspace(0, 1, 1000)
CONFUSION_SCORE, CONFUSION_IOU = 0.25, 0.45


@dataclass
class Metrics:
    """
    Attributes:
        summary: `SCORES` over the classes that have true boxes, the score `threshold` of the precision and recall,
            and `per_class`, whose scores are None for a class without true boxes.
        precision_by_recall: For each class that has true boxes, at IoU 0.5 and 101 even recalls.
        f1_by_threshold: For the same classes, at IoU 0.5 and `THRESHOLDS`.
    """

    summary: dict[str, Any]
    precision_by_recall: dict[str, np.ndarray]
    f1_by_threshold: dict[str, np.ndarray]


def _sized(boxes: np.ndarray) -> np.ndarray:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2].astype(np.float64)])


def _as_coco(images: Sequence[Sample | Detections], classes: int) -> COCO:
    entries: list[dict[str, Any]] = []
    for index, image in enumerate(images):
        scores = image.scores.tolist() if isinstance(image, Detections) else [1.0] * len(image.labels)
        for box, label, score in zip(_sized(image.boxes).tolist(), image.labels.tolist(), scores, strict=True):
            place = {"image_id": index, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            entries.append({"id": len(entries) + 1, "score": score, "iscrowd": 0, **place})
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": entries,
    }
    coco.createIndex()
    return coco


def measure(samples: Sequence[Sample], detections: Sequence[Detections], classes: Sequence[str]) -> Metrics:
    counts = np.bincount(np.concatenate([sample.labels for sample in samples]), minlength=len(classes))
    present = np.flatnonzero(counts).tolist()
    if not present:
        raise ValueError("the images to score on have no boxes")
    with contextlib.redirect_stdout(io.StringIO()):
        scorer = COCOeval(_as_coco(samples, len(classes)), _as_coco(detections, len(classes)), "bbox")
        scorer.params.catIds, scorer.params.areaRng, scorer.params.maxDets = present, [[0, np.inf]], [100]
        scorer.evaluate()
        scorer.accumulate()
    curves = scorer.eval["precision"][..., 0, 0]  # IoU × recall × class

    precision, recall = np.empty((2, len(present), len(THRESHOLDS)))
    for row, label in enumerate(present):
        matches = [match for match in scorer.evalImgs[row * len(samples) : (row + 1) * len(samples)] if match]
        scores = np.concatenate([match["dtScores"] for match in matches])
        order = np.argsort(-scores, kind="stable")
        hits = np.concatenate([match["dtMatches"][0] > 0 for match in matches])[order].cumsum()
        at = (-THRESHOLDS, -scores[order])
        precision[row] = np.interp(*at, hits / np.arange(1, len(hits) + 1), left=1) if len(hits) else 0
        recall[row] = np.interp(*at, hits / counts[label], left=0) if len(hits) else 0
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-16)
    peak = int(np.convolve(np.pad(f1.mean(0), 50, "edge"), np.ones(101), "valid").argmax())

    table = np.stack([precision[:, peak], recall[:, peak], curves[0].mean(0), curves.mean((0, 1))], 1)
    per_class = {name: {"boxes": int(n), **dict.fromkeys(SCORES)} for name, n in zip(classes, counts, strict=True)}
    names = [classes[label] for label in present]
    for name, values in zip(names, table.tolist(), strict=True):
        per_class[name].update(zip(SCORES, values, strict=True))
    summary: dict[str, Any] = dict(zip(SCORES, table.mean(0).tolist(), strict=True))
    summary |= {"threshold": float(THRESHOLDS[peak]), "images": len(samples), "per_class": per_class}
    return Metrics(summary, dict(zip(names, curves[0].T, strict=True)), dict(zip(names, f1, strict=True)))


def confusion_matrix(samples: Sequence[Sample], detections: Sequence[Detections], classes: int) -> np.ndarray:
    """Counts by true class (rows) and detected class. The last row holds false alarms, and the last column misses."""
    matrix = np.zeros((classes + 1, classes + 1), np.int64)
    for sample, found in zip(samples, detections, strict=True):
        sure, free = found.scores > CONFUSION_SCORE, np.ones(len(sample.labels), bool)
        overlaps = mask.iou(_sized(found.boxes[sure]), _sized(sample.boxes), [0] * len(free))
        for overlap, label in zip(np.reshape(overlaps, (sure.sum(), len(free))), found.labels[sure], strict=True):
            if (overlap * free > CONFUSION_IOU).any():
                taken = (overlap * free).argmax()
                matrix[sample.labels[taken], label] += 1
                free[taken] = False
            else:
                matrix[classes, label] += 1
        np.add.at(matrix[:, classes], sample.labels[free], 1)
    return matrix
