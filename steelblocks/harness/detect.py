"""From fitted images to boxes in the original images' pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.data.images import pad, stack, to_input
from steelblocks.inference.deploy import deploy

# Scoring looks at scores down to 0.001, which an untrained model passes everywhere. Only that tail is cut.
FAINT_SCORE, MAX_FAINT = 0.01, 3000
FEW_BATCHES = 8  # which a CPU finishes sooner without deploying the model


@dataclass
class Detections:
    """One image's, by falling score. `boxes` is N×4: x1, y1, x2, y2."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray


def suppress(output: np.ndarray, threshold: float, iou: float, every_class: bool) -> Detections:
    """Non-maximum suppression, class by class, of one image's (4+classes)×points output.

    Args:
        every_class: For scoring: a point may stand for each class that passes the threshold, not only for its best.
    """
    scores = output[4:]
    if every_class:
        labels, points = np.nonzero(scores > threshold)
    else:
        points = np.flatnonzero(scores.max(0) > threshold)
        labels = scores[:, points].argmax(0)
    order = np.argsort(-scores[labels, points], kind="stable")
    if every_class:
        order = order[: np.count_nonzero(scores > FAINT_SCORE) + MAX_FAINT]
    labels, points = labels[order], points[order]
    scores, boxes = scores[labels, points], output[:4, points].T.astype(np.float64, order="C")
    boxes[:, :2] -= boxes[:, 2:] / 2
    kept = np.zeros(len(scores), bool)
    for group in (np.flatnonzero(labels == label) for label in np.unique(labels)):
        kept[group[cv2.dnn.NMSBoxes(boxes[group].tolist(), scores[group].tolist(), 0, iou)]] = True
    return Detections(np.hstack([boxes[kept, :2], boxes[kept, :2] + boxes[kept, 2:]]), scores[kept], labels[kept])


class Finder:
    """Moves a detector to a device, and runs a deployed copy of it.

    Args:
        precision: "fp32", which is fp16 on a GPU; or "bf16" or "int8" on the CPU.
        count: How many images will come, if that is known.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, precision: str = "fp32", count: float = math.inf
    ) -> None:
        self.image_size, self.iou = checkpoint.image_size, checkpoint.nms_iou
        self.channels = checkpoint.model.in_channels
        self.device, self.model = device, checkpoint.model.to(device)
        # On a CPU, maps that outgrow the cache cost more than a larger batch saves.
        self.batch_size = max(1, (32 if device.type == "cuda" else 1) * 640**2 // self.image_size**2)
        is_brief = (device.type, precision) == ("cpu", "fp32") and count <= FEW_BATCHES * self.batch_size
        if not is_brief or any(module.training for module in self.model.modules()):
            calibration = checkpoint.calibration() if precision == "int8" else None
            self.model = deploy(self.model, precision=precision, calibration=calibration)
        self._pads, self._largest_batch = not is_brief, 0

    @torch.no_grad()
    def __call__(
        self, images: Sequence[np.ndarray], sizes: Sequence[tuple[int, int]], threshold: float, every_class: bool
    ) -> list[Detections]:
        """Takes images as `fit` gives them, and the width and height that each had before."""
        squares = [pad(image, self.image_size) for image in images]
        batch = [square for square, _, _ in squares]
        if self._pads:  # another shape would need another plan
            self._largest_batch = max(self._largest_batch, len(batch))
            batch += batch[-1:] * (self._largest_batch - len(batch))
        outputs = self.model(to_input(stack(batch), self.channels, self.device))
        outputs = outputs[: len(images)].float().cpu().numpy()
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
