"""Turning pixels into a model's input. An image is an array as `decoder.Picture` holds it."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from steelblocks.harness.data.decoder import read_picture

FILL = 114  # of 255: the grey around a picture


def read_image(path: Path) -> np.ndarray:
    """Raises ValueError with the cause if it cannot."""
    return read_picture(path).pixels


def fit(image: np.ndarray, size: int, channels: int, pixel_max: int) -> np.ndarray:
    """Resizes the long side to `size`, and stretches 16-bit values so that `pixel_max` is white."""
    if channels == 1 and image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    if image.dtype == np.uint16:  # this saturates, so a hot pixel is white and no more
        image = cv2.addWeighted(image, 65535 / pixel_max, image, 0, 0)
    scale = size / max(image.shape[:2])
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    # Below half size, bilinear sampling skips rows and columns, and a thin scratch with them.
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def fill_value(image: np.ndarray) -> int:
    return FILL if image.dtype == np.uint8 else FILL * 257


def pad(image: np.ndarray, size: int) -> tuple[np.ndarray, int, int]:
    """Centres an image on a square. Also gives the left and top margins."""
    height, width = image.shape[:2]
    left, top = (size - width) // 2, (size - height) // 2
    square = np.full((size, size, *image.shape[2:]), fill_value(image), image.dtype)
    square[top : top + height, left : left + width] = image
    return square, left, top


def alike(images: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """All in 16 bits if one is, and all in colour if one is."""
    if any(image.dtype == np.uint16 for image in images):
        images = [image.astype(np.uint16) * 257 if image.dtype == np.uint8 else image for image in images]
    if any(image.ndim == 3 for image in images):
        images = [cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image for image in images]
    return images


def stack(images: Sequence[np.ndarray]) -> Tensor:
    """N×H×W×C integers, with one channel if all are grey: the least there is to move to a device."""
    return torch.from_numpy(np.stack([np.atleast_3d(image) for image in alike(images)]))


def to_input(pixels: Tensor, channels: int, device: torch.device) -> Tensor:
    """What `stack` gave, as channels-last N×C×H×W in [0, 1]."""
    white = 255 if pixels.dtype == torch.uint8 else 65535
    values = pixels.to(device, non_blocking=True).float().div_(white)
    if values.shape[3] != channels:
        values = torch.cat([values] * channels, 3)
    return values.permute(0, 3, 1, 2)
