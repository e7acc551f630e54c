"""Whether an exported detector still gives its original's answers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.models import Detector

_ATTEMPTS = 5


class Errors(NamedTuple):
    boxes: float  # in pixels
    scores: float


def detector_of(checkpoint: Checkpoint) -> Detector:
    if not isinstance(checkpoint.model, Detector):
        raise TypeError(
            f"only a detector that `create_model` gives is exported, not a {type(checkpoint.model).__name__}"
        )
    return checkpoint.model


def _pictures(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Grey with shading, streaks and grain, like steel. Noise would drive a model far outside its range."""
    n, channels, height, width = shape

    def waves(channels: int, tall: int, wide: int) -> Tensor:
        coarse = torch.randn(n, channels, height // tall, width // wide, generator=generator)
        return F.interpolate(coarse, (height, width), mode="bilinear")

    return (
        0.45 + 0.06 * waves(1, 32, 32) + 0.03 * waves(1, 32, 4) + 0.02 * waves(1, 1, 1) + 0.01 * waves(channels, 2, 2)
    )


def _refusal(name: str, shape: tuple[int, ...], found: Errors, allowed: Errors) -> ValueError:
    return ValueError(
        f"on a {'×'.join(map(str, shape))} input, {name} differs from PyTorch by {found.boxes:.3g} pixels and "
        f"{found.scores:.2g} in score, where {allowed.boxes} and {allowed.scores} are allowed; nothing was written"
    )


@torch.no_grad()
def largest_errors(
    name: str, exported: Callable[[Tensor], Tensor], model: Detector, shape: tuple[int, ...], allowed: Errors
) -> Errors:
    """On a made-up picture. Raises ValueError, with the exported model's `name`, if they are more than is allowed.

    Rounding can tip LWGA's choice of maximum, or Canny's threshold, at a few places of any large picture. With those,
    each output need agree on only one of several pictures. A wrong model fails at the same outputs on all of them.
    """
    generator, error = torch.Generator().manual_seed(0), torch.tensor(torch.inf)
    can_tip = model.config["lwga"] or model.config["stem_edges"] == "canny"
    for _ in range(_ATTEMPTS if can_tip else 1):
        images = _pictures(shape, generator)
        expected = model(images)
        if not expected.isfinite().all():
            raise ValueError("the model's own output is not finite, so its weights are damaged")
        error = error.minimum((exported(images) - expected).abs())
        found = Errors(error[:, :4].max().item(), error[:, 4:].max().item())
        if found.boxes <= allowed.boxes and found.scores <= allowed.scores:
            return found
    raise _refusal(name, shape, found, allowed)


@torch.no_grad()
def typical_errors(
    name: str, exported: Callable[[Tensor], Tensor], model: Detector, shape: tuple[int, ...], allowed: Errors
) -> Errors:
    """As `largest_errors`, for a coarse format: means, in which each output weighs as much as its score."""
    images = _pictures(shape, torch.Generator().manual_seed(0))
    expected, actual = model(images), exported(images)
    error, scores = (actual - expected).abs(), expected[:, 4:].maximum(actual[:, 4:]).clamp(min=1e-12)
    best = scores.amax(1)
    boxes = (error[:, :4].mean(1) * best).sum() / best.sum()
    found = Errors(boxes.item(), ((error[:, 4:] * scores).sum() / scores.sum()).item())
    if not (found.boxes <= allowed.boxes and found.scores <= allowed.scores):
        raise _refusal(name, shape, found, allowed)
    return found
