"""The ways into the harness that `import steelblocks` offers without importing it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, overload

from torch import nn

from steelblocks.models import Detector

Model = TypeVar("Model", bound=nn.Module)


@overload
def load(path: str | os.PathLike[str], model: None = None) -> Detector: ...
@overload
def load(path: str | os.PathLike[str], model: Model) -> Model: ...
def load(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """The model in a checkpoint, in evaluation mode. Runs no code from the file. Needs safetensors.

    Args:
        path: A file, or a detector that comes with the package: "neu-det", "neu-det-llr" or "neu-det-efas".
        model: A module to load the weights into. A checkpoint of a module of your own needs one.
    """
    from steelblocks.harness.checkpoint import read_checkpoint

    return read_checkpoint(path, model=model).model


def train(
    model: str | nn.Module | None,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
    **options: Any,
) -> dict[str, Any] | None:
    """The `train` command. Gives what it wrote to metrics.json; under `torchrun`, on rank 0. Needs the `train` extra.

    Args:
        model: A name from `list_models`; None for that of `weights`, or of the run to resume; or a module that has a
            detector's outputs. A module is trained in place, and ends with the best epoch's weights.
        on_epoch: Called with each epoch's row of history.csv, once that is saved.
        options: The command's, such as `epochs=50`, `weights="neu-det"`, `resume=True` or `cuda_graphs=False`.
    """
    from steelblocks.harness.training.train import train

    return train(model, Path(data), Path(out), on_epoch=on_epoch, **options)
