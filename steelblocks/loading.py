"""The way into the harness that `import steelblocks` offers without importing it."""

import os

from steelblocks.models import Detector


def load(path: str | os.PathLike[str]) -> Detector:
    """The model in a checkpoint, in evaluation mode. Runs no code from the file. Needs safetensors.

    Args:
        path: A file, or "neu-det" for the trained detector that comes with the package.
    """
    from steelblocks.harness.checkpoint import read_checkpoint

    return read_checkpoint(path).model
