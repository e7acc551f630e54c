"""From a detector's outputs to one box for each defect."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from steelblocks.harness.scaling import Span

# Scoring looks at scores down to 0.001, which an untrained model passes everywhere. Only that tail is cut.
LEAST_SCORE, FAINT_SCORE = 0.001, 0.01
MAX_FAINT, FAINT_POINTS = 3000, 8400  # so many for each so many points, which is 640×640 pixels
VOTE_SCORE, VOTE_IOU = 0.05, 0.6
TWIN_IOU = 0.25  # from which two bands' boxes are taken for one defect, in the part of the picture that both see


@dataclass
class Detections:
    """One picture's, by falling score. `boxes` is N×4: x1, y1, x2, y2. `labels` index the classes."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def take(self, chosen: np.ndarray) -> "Detections":
        """A copy of those that a mask or some indices choose."""
        return Detections(self.boxes[chosen], self.scores[chosen], self.labels[chosen])

    def over(self, thresholds: Sequence[float]) -> "Detections":
        return self.take(self.scores > np.float32(thresholds)[self.labels])  # type: ignore[arg-type, index]


def suppress(output: np.ndarray, threshold: float | np.ndarray, iou: float, every_class: bool) -> Detections:
    """Non-maximum suppression, class by class, of one picture's (4+classes)×points output.

    Args:
        threshold: One for all classes; or, with `every_class`, a column of one for each.
        every_class: A point may stand for each class that passes, not only for its best.
    """
    scores = output[4:]
    if every_class:
        labels, points = np.divmod(np.flatnonzero(scores > threshold), scores.shape[1])
    else:
        points = np.flatnonzero(scores.max(0) > threshold)
        labels = scores[:, points].argmax(0)
    scores = scores[labels, points]
    order = np.argsort(-scores, kind="stable")
    if every_class and len(order) > MAX_FAINT:
        order = order[: np.count_nonzero(scores > FAINT_SCORE) + MAX_FAINT * max(1, output.shape[1] // FAINT_POINTS)]
    labels, scores, boxes = labels[order], scores[order], output[:4].T[points[order]].astype(np.float64, order="C")
    boxes[:, :2] -= boxes[:, 2:] / 2
    kept = np.zeros(len(scores), bool)
    for group in (np.flatnonzero(labels == label) for label in set(labels.tolist())):
        kept[group[cv2.dnn.NMSBoxes(boxes[group].tolist(), scores[group].tolist(), 0, iou)]] = True
    boxes[:, 2:] += boxes[:, :2]
    return Detections(boxes[kept], scores[kept], labels[kept])


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of boxes that broadcast against each other."""
    width, height = (
        np.minimum(first[..., axis + 2], second[..., axis + 2]) - np.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def refine(found: Detections, output: np.ndarray) -> None:
    """Moves each box to the mean, by score, of the output's boxes that agree with it, whatever the threshold."""
    for label in set(found.labels.tolist()):
        voters = np.flatnonzero(output[4 + label] > VOTE_SCORE)
        (centres, sizes), weights = np.split(output[:4, voters], 2), output[4 + label, voters]
        boxes = np.vstack([centres - sizes / 2, centres + sizes / 2]).T
        chosen, step = (
            np.flatnonzero((found.labels == label) & (found.scores > VOTE_SCORE)),
            2**18 // (len(voters) + 1) + 1,
        )
        for part in (chosen[start : start + step] for start in range(0, len(chosen), step)):
            shared = shared_areas(own := found.boxes[part, None].astype(np.float32), boxes)
            votes = (shared >= VOTE_IOU * (areas(own) + areas(boxes) - shared)) * weights
            found.boxes[part] = np.einsum("kv,ve->ke", votes, boxes) / np.maximum(votes.sum(1, keepdims=True), 1e-9)


def _hand_over(earlier: Detections, later: Detections, start: int, end: int, axis: int) -> Detections:
    """Moves each defect that two bands both found into the later's detections, and gives the earlier's others."""
    limits = np.roll([start, 0] * 2, axis), np.roll([end, np.inf] * 2, axis)
    rivals = np.flatnonzero(earlier.boxes[:, axis + 2] > start)
    seen, labels = earlier.boxes[rivals].clip(*limits), earlier.labels[rivals]
    alone = np.ones(len(earlier.scores), bool)
    for index in np.flatnonzero(later.boxes[:, axis] < end) if len(rivals) else ():
        box = later.boxes[index]
        shared = shared_areas(seen, part := box.clip(*limits))
        ious = shared / (areas(seen) + areas(part) - shared) * (labels == later.labels[index]) * alone[rivals]
        if ious.max() < TWIN_IOU:
            continue
        twin = rivals[ious.argmax()]
        other, is_weaker = earlier.boxes[twin], earlier.scores[twin] < later.scores[index]
        if other[axis] < start if is_weaker else box[axis + 2] > end:  # the stronger one's band has cut it short
            box[:2], box[2:] = np.minimum(box, other)[:2], np.maximum(box, other)[2:]
        elif not is_weaker:
            box[:] = other
        later.scores[index], alone[twin] = max(later.scores[index], earlier.scores[twin]), False
    return earlier.take(alone)


def join_bands(found: Sequence[Detections], spans: Sequence[Span], axis: int) -> Detections:
    """Those of overlapping bands as one picture's. Each band answers for what reaches its half of an overlap.

    Args:
        axis: 0 if the spans are columns, and 1 if they are rows.
    """
    earlier, parts = found[0], []
    for later, ((_, end), (start, _)) in zip(found[1:], pairwise(spans), strict=True):
        seam, slack = (start + end) / 2, (end - start) / 32  # or each might leave a speck on the seam to the other
        earlier = earlier.take(earlier.boxes[:, axis] < seam + slack)
        later = later.take(later.boxes[:, axis + 2] > seam - slack)
        parts.append(_hand_over(earlier, later, start, end, axis))
        earlier = later
    if not parts:
        return earlier
    columns = zip(*((part.boxes, part.scores, part.labels) for part in (*parts, earlier)), strict=True)
    joined = Detections(*map(np.concatenate, columns))
    return joined.take(np.argsort(-joined.scores, kind="stable"))
