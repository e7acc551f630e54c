"""Reading image files, and turning pixels into a model's input.

An image is a uint8 or uint16 array, upright: H×W if it is grey, however it was saved, and H×W×3 in RGB order if not.
"""

import warnings
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

SUFFIXES = (".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 2**30
MAX_SIDE = 1_000_000
MAX_FILE_BYTES = 2**31 - 1
FILL = 114  # of 255: the grey around a picture

Image.MAX_IMAGE_PIXELS = None  # Pillow's own limit is below a line-scan frame; `read_orientation` applies ours
warnings.filterwarnings("ignore", module="PIL")  # about metadata, and without a file's name
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def read_orientation(path: Path) -> int:
    """Reads the header alone, refuses a file past the limits, and gives the EXIF orientation; 1 is upright."""
    try:
        length = path.stat().st_size
        with Image.open(path, formats=["JPEG", "PNG", "TIFF", "BMP", "WEBP", "PPM"]) as image:
            width, height = image.size
            paged = image.format == "TIFF" and getattr(image, "is_animated", False)
            # The base class's method, because PNG's own would decode the pixels.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception as error:  # each of Pillow's parsers has its own
        raise ValueError(getattr(error, "strerror", None) or "it is damaged, or is not an image") from error
    if length > MAX_FILE_BYTES:
        raise ValueError("the file is over the limit of 2 GiB")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side")
    if paged:
        raise ValueError("it has several pages; save each as a file of its own")
    return orientation


def read_image(path: Path) -> np.ndarray:
    """Raises ValueError with the cause if it cannot."""
    read_orientation(path)
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if image is None:
        raise ValueError("it is truncated or damaged")
    if image.dtype not in (np.uint8, np.uint16):
        raise ValueError(f"its pixels are {image.dtype}; save them as unsigned integers of 8 or 16 bits")
    if image.ndim == 2:
        return image
    blue, green, red = cv2.split(image)
    return red if np.array_equal(red, green) and np.array_equal(red, blue) else cv2.merge([red, green, blue])


def white_level(image: np.ndarray) -> int:
    """The largest value of 8, 10, 12, 14 or 16 bits, whichever is the least that holds the image."""
    brightest = 0 if image.dtype == np.uint8 else image.max()
    return next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if brightest < 2**bits)


def fit(image: np.ndarray, size: int, channels: int, pixel_max: int) -> np.ndarray:
    """Resizes the long side to `size`, and stretches 16-bit values so that `pixel_max` is white."""
    if channels == 1 and image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    if image.dtype == np.uint16:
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
