"""How large a model sees a picture: fitted into its square, or at one scale, and then in bands if it is very large."""

import math
import statistics
from collections.abc import Iterable, Sequence

Size = tuple[int, int]  # width and height
Span = tuple[int, int]  # start and end, along one side

MIN_SCALE, MAX_SCALE = 0.001, 32
LIKE_ASPECT, LIKE_SIZE = 1.25, 4  # how many times a picture's proportions and size may be a training picture's
FRAME_ASPECT, FRAME_SHRINKING = 2, 16  # past both, no model can have learnt from a picture that was fitted
MUCH_SHRINKING = 4

STRIDE = 32
BAND_PIXELS = 6_000_000  # of the model's, in one pass; `yolo11n` takes about 100 bytes for each
MAX_OVERLAP = 1024  # more than the longest box that a detector's head can give
MAX_MODEL_PIXELS = 2**32


def _aspect(size: Size) -> float:
    return max(size) / min(size)


def describe_fitting(sizes: Sequence[Size], image_size: int) -> tuple[float, tuple[Size, ...]]:
    """For pictures that are each fitted into the square: their median scale, and the largest of each shape."""
    largest = {round(8 * math.log2(_aspect(size))): size for size in sorted(sizes, key=max)}
    scale = image_size / statistics.median_low(map(max, sizes))
    return min(max(scale, MIN_SCALE), MAX_SCALE), tuple(largest.values())


def choose_scale(size: Size, image_size: int, scale: float | None, fitted_sizes: Iterable[Size]) -> float | None:
    """Model pixels for each of the picture's, or None to fit it. The other arguments are a checkpoint's."""
    if scale is None:
        return 1.0 if _aspect(size) > FRAME_ASPECT and max(size) > FRAME_SHRINKING * image_size else None
    for fitted in fitted_sizes:
        if 1 / LIKE_ASPECT <= _aspect(size) / _aspect(fitted) <= LIKE_ASPECT and max(size) <= LIKE_SIZE * max(fitted):
            return None
    return scale


def doubt_about(size: Size, image_size: int) -> str:
    """What to tell the user of a checkpoint that holds no scale, if a picture is far larger than its square."""
    if (shrinking := max(size) / image_size) <= MUCH_SHRINKING:
        return ""
    fate = "is run at its own size" if choose_scale(size, image_size, None, ()) else f"is shrunk {shrinking:.0f} times"
    way = "`steelblocks eval DATA --scale fit --out FILE` adds it from the data that it was trained on"
    return f"a picture of {size[0]}×{size[1]} {fate}, as the checkpoint holds no scale; {way}"


def padded(side: int) -> int:
    return -(-side // STRIDE) * STRIDE


def _spans(length: int, most: float, overlap: float) -> list[Span]:
    """As few as will do, and all of one length, so that one plan of the model serves them."""
    if length <= most:
        return [(0, length)]
    count = math.ceil((length - overlap) / (most - overlap))
    each = math.ceil((length + (count - 1) * overlap) / count)
    return [(start := index * (length - each) // (count - 1), start + each) for index in range(count)]


def bands(size: Size, scale: float, image_size: int) -> tuple[list[Span], list[Span]]:
    """The columns and the rows that a picture is cut into, in its own pixels. There is one of each unless it is huge.

    They overlap by twice the side of what the model was trained on, which holds any defect that it knows.
    """
    short, long = sorted(size)
    if (pixels := max(short * scale, STRIDE) * long * scale) > MAX_MODEL_PIXELS:
        raise ValueError(f"at the scale {scale:g} it is over the limit of {MAX_MODEL_PIXELS:,} pixels")
    if pixels <= BAND_PIXELS:
        return [(0, size[0])], [(0, size[1])]
    overlap = min(2 * image_size, MAX_OVERLAP)
    across = _spans(short, BAND_PIXELS / (3 * overlap) / scale, overlap / scale)  # leaves 3 overlaps for the length
    along = _spans(long, BAND_PIXELS / max(across[0][1] * scale, STRIDE) / scale, overlap / scale)
    return (across, along) if size[0] == short else (along, across)
