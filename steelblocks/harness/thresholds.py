"""Choosing the score that each class must pass, from a split that the model was not trained on."""

import math
from collections.abc import Sequence

import numpy as np

from steelblocks.harness.checkpoint import USUAL_THRESHOLD
from steelblocks.harness.data import Sample
from steelblocks.harness.detect import FAINT_SCORE, LEAST_SCORE, Detections
from steelblocks.harness.matching import FOUND_IOU, match

_LOGITS = np.linspace(-7, 7, 281)
_SCORES = 1 / (1 + np.exp(-_LOGITS))
SPREAD = 1.2  # in logits, by which one defect's score says little about the next; it falls as more are seen
MISS_COST = 2  # in false alarms


def _expected_over(scores: np.ndarray, spread: float) -> np.ndarray:
    """How many new scores would pass each of `_SCORES`, if one lay about `spread` logits from each of these."""
    counts = np.bincount(np.searchsorted(_SCORES[:-1], scores[scores > 0]), minlength=len(_SCORES))
    return (0.5 + np.tanh((_LOGITS - _LOGITS[:, None]) / (2 * spread)) / 2) @ counts


def _f_score(hits: np.ndarray, alarms: np.ndarray, count: int) -> np.ndarray:
    """For each of `_SCORES`, with the scores blurred, so that it peaks inside a gap and not at the edge of a sample.

    Defects differ more than clean steel does, so they are blurred more, and the peak lies nearer to the false alarms.
    """
    spread = SPREAD / max(count, 1) ** (1 / 3)
    found, false = _expected_over(hits, spread), _expected_over(np.append(alarms, FAINT_SCORE), 0.75 * spread)
    return (1 + MISS_COST) * found / (MISS_COST * count + found + false + 1e-9)


def choose_thresholds(
    samples: Sequence[Sample], detections: Sequence[Detections], classes: int, iou: float = FOUND_IOU
) -> list[float]:
    """Each class's best mean of two F-scores: of boxes, and of whole frames, which weighs the share of clean ones.

    A class that the split lacks, or that is never found, gets the usual threshold.
    """
    matches, thresholds = match(samples, detections, classes, iou), []
    clean_share, outcomes = matches.clean.mean(), matches.found
    for label, (defects, shows) in enumerate(zip(matches.defects.T, matches.shows.T, strict=True)):
        own, best = matches.labels == label, np.zeros(len(samples))
        np.maximum.at(best, matches.images[own], matches.scores[own])
        boxes = _f_score(matches.scores[own & (outcomes == 1)], matches.scores[own & (outcomes == 0)], defects.sum())
        frames = _f_score(best[shows], best[matches.clean], shows.sum())
        merit = ((1 - clean_share) * boxes + clean_share * frames) * (_SCORES >= FAINT_SCORE)
        thresholds.append(round(float(_SCORES[merit.argmax()]), 3) if merit.any() else USUAL_THRESHOLD)
    return thresholds


def thresholds_for_recall(
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    recall: float,
    otherwise: Sequence[float],
    iou: float = FOUND_IOU,
) -> list[float]:
    """The strictest that find that share of each class's defects, or as many as can be found.

    Each lies midway between the last defect that it needs and the next detection.

    Args:
        otherwise: For the classes of which no defect is found.
    """
    matches, thresholds = match(samples, detections, len(otherwise), iou), list(otherwise)
    for label, count in enumerate(matches.defects.sum(0).tolist()):
        scores, outcomes = matches.scores[matches.labels == label], matches.found[matches.labels == label]
        if len(needed := scores[outcomes == 1][: math.ceil(round(recall * count, 9))]):
            thresholds[label] = math.sqrt(
                float(needed[-1]) * float(scores[scores < needed[-1]].max(initial=LEAST_SCORE))
            )
    return thresholds
