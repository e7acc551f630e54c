"""256 bits of a picture's grain, most of which outlast resizing and compression, as no digest of its pixels does."""

from collections.abc import Sequence

import cv2
import numpy as np

# Of 256. On NEU-DET, copies at JPEG quality 75 are up to 52 bits from their originals, and two pictures about 128.
_MAX_DISTANCE = 56
_MIN_SET_BITS = 96  # grain sets half of the bits, and a flat area none
_BLOCK = 256


def likeness_of(image: np.ndarray) -> bytes:
    """On a grid of 32×32 cells, which diagonal of each 2×2 is the brighter. Empty for a picture with too little grain.

    Lighting, and edges along the rows or columns, which the frames of one camera share, leave that undecided.
    """
    small = cv2.resize(image, (min(image.shape[1], 256), min(image.shape[0], 256)), interpolation=cv2.INTER_AREA)
    grey = np.atleast_3d(small).sum(2, np.float32)
    cells = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA)
    bits = cells[::2, ::2] + cells[1::2, 1::2] > (cells[::2, 1::2] + cells[1::2, ::2]) * 1.00001  # past rounding
    return np.packbits(bits).tobytes() if min(grey.shape) >= 32 and bits.sum() >= _MIN_SET_BITS else b""


def count_alike(likenesses: Sequence[bytes], others: Sequence[bytes]) -> np.ndarray:
    """For each likeness, how many of the others are of the same picture. An empty one is like none."""

    def signs(rows: Sequence[bytes]) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(b"".join(row.ljust(32) for row in rows), np.uint8)).reshape(-1, 256)
        return (bits * np.float32(2) - 1) * np.array([*map(bool, rows)], np.float32)[:, None]

    counts, columns = np.zeros(len(likenesses), np.int64), signs(others).T
    for start in range(0, len(likenesses) if others else 0, _BLOCK):
        agreement = signs(likenesses[start : start + _BLOCK]) @ columns
        counts[start : start + _BLOCK] = np.count_nonzero(agreement >= 256 - 2 * _MAX_DISTANCE, 1)
    return counts
