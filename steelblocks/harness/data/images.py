"""Turning pixels into a model's input. An image is an array as `decoder.Picture` holds it."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from steelblocks.harness.data.decoder import Picture, read_picture

FILL = 114  # of 255: the grey around a picture


def read_image(path: Path) -> np.ndarray:
    """Raises ValueError with the cause if it cannot."""
    return read_picture(path).pixels


def as_picture(array: np.ndarray) -> Picture:
    """A camera's frame. Raises ValueError with the cause if it is not one."""
    if array.dtype.kind != "u" or array.dtype.itemsize > 2:
        raise ValueError(f"its pixels are {array.dtype}; expected uint8 or uint16")
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,)) or not array.size:
        raise ValueError(f"its shape is {array.shape}; expected H×W, or H×W×3 in RGB order")
    pixels = np.asarray(array[..., 0] if array.shape[2:] == (1,) else array, array.dtype.newbyteorder("="))
    if pixels.ndim == 3 and pixels.strides[2] < 0:  # `bgr[..., ::-1]`, which NumPy would copy a value at a time
        pixels = cv2.cvtColor(pixels[..., ::-1], cv2.COLOR_BGR2RGB)
    return Picture(pixels, 1, 255 if pixels.dtype == np.uint8 else None)


def fit(image: np.ndarray, size: int, channels: int, pixel_max: int) -> np.ndarray:
    """As `rescale`, to a long side of `size`."""
    return rescale(image, size / max(image.shape[:2]), channels, pixel_max)


def rescale(image: np.ndarray, scale: float, channels: int, pixel_max: int) -> np.ndarray:
    """Resizes both sides by `scale`, and stretches 16-bit values so that `pixel_max` is white."""
    if channels == 1 and image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    if image.dtype == np.uint16:  # this saturates, so a hot pixel is white and no more
        image = cv2.addWeighted(image, 65535 / pixel_max, image, 0, 0)
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    # Below half size, bilinear sampling skips rows and columns, and a thin scratch with them.
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def fill_value(image: np.ndarray) -> int:
    return FILL if image.dtype == np.uint8 else FILL * 257


def pad(image: np.ndarray, width: int, height: int | None = None) -> tuple[np.ndarray, int, int]:
    """Centres an image on a rectangle, or without a height on a square. Also gives the left and top margins."""
    across, down = width - image.shape[1], (height or width) - image.shape[0]
    left, top, grey = across // 2, down // 2, (fill_value(image),) * 3
    if across or down:
        image = cv2.copyMakeBorder(image, top, down - top, left, across - left, cv2.BORDER_CONSTANT, value=grey)
    return image, left, top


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
    if device.type == "cpu":  # where this takes one pass over the floats, and torch three
        array = pixels.cpu().numpy()
        if array.shape[3] != channels:
            array = cv2.merge([array.reshape(-1, *array.shape[2:])] * channels).reshape(*array.shape[:3], -1)
        return torch.from_numpy(np.divide(array, white, dtype=np.float32)).permute(0, 3, 1, 2)
    values = pixels.to(device, non_blocking=True).float().div_(white)
    if values.shape[3] != channels:
        values = torch.cat([values] * channels, 3)
    return values.permute(0, 3, 1, 2)
