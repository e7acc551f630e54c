"""The trained detector that comes with the package. README.md, beside this file, is its model card."""

import os
from pathlib import Path

NAME = "neu-det"
FILE = Path(__file__).with_name(f"{NAME}.safetensors")
CARD = Path(__file__).with_name("README.md")
LIMIT = "it has seen only 200×200 crops of hot-rolled steel, and none without a defect"


def locate(checkpoint: str | os.PathLike[str]) -> Path:
    """The file that a user means: the shipped one for its name, unless a file has that name."""
    return FILE if os.fspath(checkpoint) == NAME and not os.path.isfile(checkpoint) else Path(checkpoint)
