"""The trained detectors that come with the package. README.md, beside this file, is their model card."""

import os
from pathlib import Path

DEFAULT = "neu-det"
FILES = {name: Path(__file__).with_name(f"{name}.safetensors") for name in (DEFAULT, "neu-det-llr", "neu-det-efas")}
CARD = Path(__file__).with_name("README.md")
LIMIT = "it has seen only 200×200 crops of hot-rolled steel, and no clean steel but drawings"


def locate(checkpoint: str | os.PathLike[str]) -> Path:
    """The file that a user means: a shipped one for its name, unless a file has that name."""
    name = os.fspath(checkpoint)
    return FILES[name] if name in FILES and not os.path.isfile(name) else Path(name)


def shipped_name(checkpoint: str | os.PathLike[str]) -> str | None:
    """None for a file of the user's own."""
    return next((name for name, file in FILES.items() if file == locate(checkpoint)), None)
