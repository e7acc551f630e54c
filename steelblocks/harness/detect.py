"""From fitted images to boxes in the original images' pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.images import pad, stack, to_input
from steelblocks.inference.deploy import deploy

MAX_CANDIDATES = 30_000
MAX_DETECTIONS = 300


@dataclass
class Detections:
    """One image's, by falling score. `boxes` is N×4: x1, y1, x2, y2."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def suppress(output: np.ndarray, threshold: float, iou: float, every_class: bool) -> Detections:
    """Non-maximum suppression, class by class, of one image's (4+classes)×points output.

    Args:
        every_class: A point may stand for each class that passes the threshold, and not only for its best.
    """
    scores = output[4:]
    if every_class:
        labels, points = np.nonzero(scores > threshold)
    else:
        points = np.flatnonzero(scores.max(0) > threshold)
        labels = scores[:, points].argmax(0)
    order = np.argsort(-scores[labels, points], kind="stable")[:MAX_CANDIDATES]
    labels, points = labels[order], points[order]
    scores, boxes = scores[labels, points], output[:4, points].T.astype(np.float64, order="C")
    boxes[:, :2] -= boxes[:, 2:] / 2
    # No box depends on a lower-scored one, so the best few are enough whenever they leave a full list.
    count, kept = 2 * MAX_DETECTIONS, np.empty(0, np.int64)
    while len(scores):
        groups = [np.flatnonzero(labels[:count] == label) for label in np.unique(labels[:count])]
        kept = np.concatenate([g[cv2.dnn.NMSBoxes(boxes[g].tolist(), scores[g].tolist(), 0, iou)] for g in groups])
        if len(kept) >= MAX_DETECTIONS or count >= len(scores):
            break
        count *= 3
    kept = np.sort(kept)[:MAX_DETECTIONS]
    return Detections(np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]]), scores[kept], labels[kept])


class Finder:
    """Moves a detector to a device, and runs a deployed copy of it."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.image_size, self.iou = checkpoint.image_size, checkpoint.nms_iou
        self.channels = checkpoint.model.in_channels
        self.device, self.model = device, deploy(checkpoint.model.to(device))
        # On a CPU, maps that outgrow the cache cost more than a larger batch saves.
        self.batch_size = max(1, (32 if device.type == "cuda" else 1) * 640**2 // self.image_size**2)

    @torch.no_grad()
    def __call__(
        self, images: Sequence[np.ndarray], sizes: Sequence[tuple[int, int]], threshold: float, every_class: bool
    ) -> list[Detections]:
        """Takes images as `fit` gives them, and the width and height that each had before."""
        squares = [pad(image, self.image_size) for image in images]
        outputs = self.model(to_input(stack([square for square, _, _ in squares]), self.channels, self.device))
        outputs = outputs.float().cpu().numpy()
        if not np.isfinite(outputs).all():
            raise FloatingPointError("the model's output is not finite, so its weights have diverged or are damaged")
        results = []
        for output, image, (_, left, top), (width, height) in zip(outputs, images, squares, sizes, strict=True):
            found = suppress(output, threshold, self.iou, every_class)
            boxes = (found.boxes - (left, top) * 2) * ((width / image.shape[1], height / image.shape[0]) * 2)
            boxes = boxes.clip(0, (width, height) * 2)
            visible = (boxes[:, 2:] > boxes[:, :2]).all(1)
            results.append(Detections(boxes[visible], found.scores[visible], found.labels[visible]))
        return results
