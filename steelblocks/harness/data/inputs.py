"""What any input file must be before it is read."""

import os
import stat
from pathlib import Path


def check_file(path: Path, limit_mib: int) -> None:
    """Raises ValueError for one that cannot be read, would never end, or is past the limit."""
    try:
        os.close(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))  # a pipe would wait for its writer
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("it is not a regular file")
        if status.st_size >= limit_mib * 2**20:
            raise ValueError(f"the file is over the limit of {limit_mib:,} MiB")
    except OSError as error:
        raise ValueError(error.strerror) from error
