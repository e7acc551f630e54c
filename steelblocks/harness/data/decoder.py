"""From an image file to the pixels that its header means. OpenImageIO decodes the compressed formats."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import cv2
import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from steelblocks.harness.data import pnm, tiff
from steelblocks.harness.data.inputs import check_file

if TYPE_CHECKING:
    from OpenImageIO import ImageInput

SUFFIXES = (".bmp", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
MAX_PIXELS = 2**30
MAX_SIDE = 1_000_000
MAX_FILE_MIB = 2048

# What libjpeg says of the headers that some cameras write. The pixels are whole.
_HARMLESS = re.compile("extraneous bytes before marker 0x(db|c[02]|e.|fe)|JFIF revision|Invalid SOS parameters")


@dataclass
class Picture:
    """
    Attributes:
        pixels: uint8 or uint16, upright: H×W if it is grey, however it was saved, and H×W×3 in RGB order if not.
        orientation: The EXIF orientation that was applied; 1 is none.
        stated_white: The value of white, where the file says it. 16 bits alone say nothing of the sensor.
    """

    pixels: np.ndarray
    orientation: int
    stated_white: int | None

    def white_level(self, stored: int = 255) -> int:
        """The file's own; or else the sensor's `stored` one; or else that of the least even depth that holds it.

        A stored level of 255 names no sensor, and one that most of the picture passes is another sensor's.
        """
        if self.stated_white:
            return self.stated_white
        if stored > 255 and np.count_nonzero(self.pixels > stored) <= self.pixels.size / 2:
            return stored
        hot = min(16, self.pixels.size // 100) + self.pixels.size // 10_000
        return next(level for level in (255, 1023, 4095, 16383, 65535) if np.count_nonzero(self.pixels > level) <= hot)


def read_picture(path: Path) -> Picture:
    """Raises ValueError with the cause if it cannot."""
    check_file(path, MAX_FILE_MIB)
    try:
        with path.open("rb") as handle:
            if (start := handle.read(2**16)).startswith(b"BM"):
                return _read_bmp(handle)
            if header := pnm.read_header(start):
                _check_size(header.width, header.height)
                return _picture(pnm.read_pixels(path, header), 1, header.white)
            # OpenImageIO takes only names in UTF-8, and those from an archive may not be.
            is_text = os.fsencode(path) == str(path).encode(errors="replace")
            with _opened(str(path) if is_text else f"/dev/fd/{handle.fileno()}") as file:
                return _decode(path, file)
    except (MemoryError, cv2.error) as error:
        raise ValueError("there is not enough memory for the size that it states") from error
    except (ValueError, ImportError):
        raise
    except Exception as error:  # each of Pillow's parsers has its own
        raise ValueError("it is damaged, or is not an image") from error


def _read_bmp(handle: BinaryIO) -> Picture:
    """Many cameras write these, and OpenImageIO takes several times as long over them."""
    handle.seek(0)
    file = BmpImageFile(handle)
    _check_size(*file.size)
    try:
        pixels = np.array(file if file.mode in ("L", "RGB") else file.convert("RGB"))
    except (OSError, ValueError) as error:
        raise ValueError("it is truncated or damaged") from error
    return _picture(np.atleast_3d(pixels), 1, 255)


@contextmanager
def _opened(name: str) -> Iterator["ImageInput"]:
    import OpenImageIO  # not at the top, since it sets a variable in the environment

    options = OpenImageIO.ImageSpec()
    options["oiio:UnassociatedAlpha"] = 1  # or colours would be multiplied by it
    if (file := OpenImageIO.ImageInput.open(name, options)) is None:
        large = "may not exceed" in (message := OpenImageIO.geterror())
        raise ValueError(_with_cause("it is over the limit" if large else "it is damaged, or is not an image", message))
    try:
        yield file
    finally:
        file.close()
        file.geterror()  # one that is left unread is printed


def _with_cause(text: str, message: str) -> str:
    cause = re.sub(r' ?\(?".*"\)?|\. .*', "", message.partition("\n")[0])  # one sentence, without the file's name
    return f"{text} ({cause:.100})" if cause else text


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise ValueError(f"{width}×{height} is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side")


def _decode(path: Path, file: "ImageInput") -> Picture:
    spec = file.spec()
    _check_size(spec.width, spec.height)
    if str(spec.format) not in ("uint8", "uint16"):
        raise ValueError(f"its pixels are {spec.format}; save them as unsigned integers of 8 or 16 bits")
    grey = spec.nchannels < 3 or spec.get("tiff:PhotometricInterpretation") in (tiff.WHITE_IS_ZERO, tiff.BLACK_IS_ZERO)
    pixels = file.read_image(0, 0, 0, 1 if grey else 3, spec.format)
    if "not configured" in (message := file.geterror()):
        raise ValueError(f"its compression, {spec.get('compression')}, is not supported; use LZW or Deflate")
    if "random access" in message and spec.get("tiff:PhotometricInterpretation") == tiff.CMYK:
        raise ValueError("CMYK in compressed planes is not supported; save it as RGB")
    # libjpeg gives only its first warning, so after a harmless one a cut shows only in the grey that fills the rest.
    if pixels is None or (message and (not _HARMLESS.search(message) or (pixels[-1, -8:] == 128).all())):
        raise ValueError(_with_cause("it is truncated or damaged", message))
    if pixels.ndim > 3 or (file.seek_subimage(1, 0) and not file.spec().get("tiff:subfiletype", 0) & tiff.THUMBNAIL):
        raise ValueError("it has several pages; save each as a file of its own")
    if file.format_name() == "tiff":
        pixels = tiff.amend(path, spec, pixels, read_picture)
    white = 2**16 - 2 ** (16 - spec.get("oiio:BitsPerSample", 16))
    if pixels.dtype == np.uint16:
        pixels &= white  # fewer bits come stretched to 16, and the digests in run folders are of them shifted
    return _picture(pixels, spec.get_int_attribute("Orientation"), white)


def _picture(pixels: np.ndarray, orientation: int, white: int) -> Picture:
    """From H×W×C values as they are stored."""
    first, *others = cv2.split(pixels) if pixels.shape[2] > 1 else [pixels[..., 0]]
    pixels = first if all(np.array_equal(first, other) for other in others) else pixels
    orientation = orientation if orientation in range(1, 9) else 1
    down, across = (-1 if orientation in mirrored else 1 for mirrored in ((3, 4, 7, 8), (2, 3, 6, 7)))
    pixels = np.ascontiguousarray((cv2.transpose(pixels) if orientation > 4 else pixels)[::down, ::across])
    return Picture(pixels, orientation, 255 if pixels.dtype == np.uint8 else white if white < 65535 else None)
