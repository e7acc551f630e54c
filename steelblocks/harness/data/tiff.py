"""Where OpenImageIO stops short of a TIFF's header."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import TiffImagePlugin as tags

if TYPE_CHECKING:
    from OpenImageIO import ImageSpec

WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, PALETTE, _MASK, CMYK, _YCBCR = range(7)  # photometric interpretations
_OLD_JPEG, _JPEG = 6, 7  # compressions
THUMBNAIL = 1  # a bit of the subfile type


def amend(path: Path, spec: "ImageSpec", pixels: np.ndarray, read: Callable[[Path], object]) -> np.ndarray:
    """The pixels as they are stored, with black at 0. `read` raises ValueError for a damaged JPEG file."""
    photometric, compression = spec.get("tiff:PhotometricInterpretation", BLACK_IS_ZERO), spec.get("tiff:Compression")
    if photometric > _YCBCR:  # Lab comes with a tint, and a sensor's mosaic as grey
        raise ValueError("its values are Lab or raw colour; save it as grey or RGB")
    may_come_mirrored = photometric > RGB or compression in (_OLD_JPEG, _JPEG)
    if spec.get("Orientation", 1) > 1 and may_come_mirrored:
        raise ValueError("a turned TIFF must be grey or RGB, without JPEG compression; save it upright")
    if compression == _JPEG:
        _check_jpeg_blocks(path, read)
    if photometric == PALETTE and spec.get("oiio:BitsPerSample") <= 8:  # it rounds most palettes down by a level
        with tags.TiffImageFile(path) as file:
            return np.array(file.convert("RGB"))
    return ~pixels if photometric == WHITE_IS_ZERO and pixels.dtype == np.uint16 else pixels  # it inverts only 8 bits


def _check_jpeg_blocks(path: Path, read: Callable[[Path], object]) -> None:
    """Reads each strip or tile as a JPEG file, since inside a TIFF the warnings of damage are dropped."""
    with tags.TiffImageFile(path) as file, path.open("rb") as content, tempfile.TemporaryDirectory() as folder:
        header, block = file.tag_v2, Path(folder, "block.jpg")
        starts = header.get(tags.STRIPOFFSETS) or header[tags.TILEOFFSETS]
        for start, length in zip(starts, header.get(tags.STRIPBYTECOUNTS) or header[tags.TILEBYTECOUNTS], strict=True):
            content.seek(start + 2)
            block.write_bytes(header.get(tags.JPEGTABLES, b"\xff\xd8\xff\xd9")[:-2] + content.read(length - 2))
            read(block)
