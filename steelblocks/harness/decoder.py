"""From an image file to the pixels that its header means, by OpenImageIO."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from steelblocks.harness import tiff
from steelblocks.harness.inputs import check_file

if TYPE_CHECKING:
    from OpenImageIO import ImageInput, ImageSpec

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
    import OpenImageIO  # not at the top, since it sets a variable in the environment

    check_file(path, MAX_FILE_MIB)
    options = OpenImageIO.ImageSpec()
    options["oiio:UnassociatedAlpha"] = 1  # or colours would be multiplied by it
    try:
        with path.open("rb") as handle:  # OpenImageIO takes only names in UTF-8, and those from an archive may not be
            name = (
                str(path) if os.fsencode(path) == str(path).encode(errors="replace") else f"/dev/fd/{handle.fileno()}"
            )
            file = OpenImageIO.ImageInput.open(name, options)
        if file is None:
            raise ValueError(_with_cause("it is damaged, or is not an image", OpenImageIO.geterror()))
        try:
            return _decode(path, file)
        finally:
            file.close()
            file.geterror()  # one that is left unread is printed
    except (MemoryError, cv2.error) as error:
        raise ValueError("there is not enough memory for the size that it states") from error
    except ValueError:
        raise
    except Exception as error:  # each of Pillow's parsers has its own
        raise ValueError("it is damaged, or is not an image") from error


def _with_cause(text: str, message: str) -> str:
    cause = re.sub(r' ?\(?".*"\)?', "", message.partition("\n")[0])  # without the file's name
    return f"{text} ({cause:.100})" if cause else text


def _decode(path: Path, file: "ImageInput") -> Picture:
    spec = file.spec()
    if spec.width * spec.height > MAX_PIXELS or max(spec.width, spec.height) > MAX_SIDE:
        limit = f"{MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side"
        raise ValueError(f"{spec.width}×{spec.height} is over the limit of {limit}")
    if str(spec.format) not in ("uint8", "uint16"):
        raise ValueError(f"its pixels are {spec.format}; save them as unsigned integers of 8 or 16 bits")
    grey = spec.nchannels < 3 or spec.get("tiff:PhotometricInterpretation") in (tiff.WHITE_IS_ZERO, tiff.BLACK_IS_ZERO)
    pixels = file.read_image(0, 0, 0, 1 if grey else 3, spec.format)
    message = file.geterror()
    if "not configured" in message:
        raise ValueError(f"its compression, {spec.get('compression')}, is not supported; use LZW or Deflate")
    # libjpeg gives only its first warning, so after a harmless one a cut shows only in the grey that fills the rest.
    if pixels is None or (message and (not _HARMLESS.search(message) or (pixels[-1, -8:] == 128).all())):
        raise ValueError(_with_cause("it is truncated or damaged", message))
    if pixels.ndim > 3 or (file.seek_subimage(1, 0) and not file.spec().get("tiff:subfiletype", 0) & 1):  # a thumbnail
        raise ValueError("it has several pages; save each as a file of its own")

    if file.format_name() == "tiff":
        pixels = tiff.amend(path, spec, pixels, read_picture)
    if grey:
        pixels = pixels[..., 0]
    else:
        red, green, blue = cv2.split(pixels)
        pixels = red if np.array_equal(red, green) and np.array_equal(red, blue) else pixels
    orientation = turn if (turn := spec.get_int_attribute("Orientation")) in range(1, 9) else 1
    down, across = (-1 if orientation in mirrored else 1 for mirrored in ((3, 4, 7, 8), (2, 3, 6, 7)))
    pixels = np.ascontiguousarray((cv2.transpose(pixels) if orientation > 4 else pixels)[::down, ::across])
    if pixels.dtype == np.uint8:
        return Picture(pixels, orientation, 255)
    white = _stated_white(path, file.format_name(), spec)
    if white == 65535:
        return Picture(pixels, orientation, None)
    # The values come stretched to 16 bits. A PNM's go back to its own and a packed TIFF's are shifted, as in digests.
    pixels = cv2.addWeighted(pixels, white / 65535, pixels, 0, 0) if file.format_name() == "pnm" else pixels & white
    return Picture(pixels, orientation, white)


def _stated_white(path: Path, format: str, spec: "ImageSpec") -> int:
    if format != "pnm":
        return 2**16 - 2 ** (16 - spec.get("oiio:BitsPerSample", 16))
    with path.open("rb") as file:
        return int(re.sub(rb"#[^\r\n]*", b" ", file.read(2**16)).split(maxsplit=4)[3])
