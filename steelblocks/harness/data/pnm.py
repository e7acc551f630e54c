"""PGM and PPM, as line-scan cameras write them. OpenImageIO stops at 65,535 rows, and hides the stated white."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

_HEADER = re.compile(rb"P([2356])" + 3 * rb"(?:\s|#[^\r\n]*[\r\n])+(\d{1,9})" + rb"\s")


class Header(NamedTuple):
    kind: int
    width: int
    height: int
    white: int
    length: int
    ends_in_crlf: bool


def read_header(start: bytes) -> Header | None:
    """None for a file of another format."""
    if not (match := _HEADER.match(start)):
        return None
    return Header._make([*map(int, match.groups()), match.end(), start.startswith(b"\r\n", match.end() - 1)])


def read_pixels(path: Path, header: Header) -> np.ndarray:
    """H×W×C. Values of 8 bits are stretched so that white is 255, and deeper ones are as they are."""
    shape = header.height, header.width, 3 if header.kind in (3, 6) else 1
    count, deep = shape[0] * shape[1] * shape[2], header.white > 255
    if header.kind < 4:  # in decimal
        values = np.fromiter(map(int, re.sub(rb"#.*", b"", path.read_bytes()[header.length :]).split()), np.float32)
    else:
        # One byte ends the header, but Windows programs write two, and only the file's length tells them from a pixel.
        two = header.ends_in_crlf and path.stat().st_size == header.length + 1 + count * (1 + deep)
        values = np.fromfile(path, ">u2" if deep else "u1", count, offset=header.length + two)
    if not 0 < count <= len(values) or not 0 < header.white < 2**16:
        raise ValueError("it is truncated or damaged")
    values = (
        values[:count]
        if header.white >= 255
        else (values[:count] * np.float32(255 / header.white)).round().clip(0, 255)
    )
    return values.astype(np.uint16 if deep else np.uint8, copy=False).reshape(shape)
