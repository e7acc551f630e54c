"""Whether an exported detector still gives its original's answers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ATTEMPTS = 3


class Errors(NamedTuple):
    boxes: float  # in pixels
    scores: float


@torch.no_grad()
def largest_errors(
    name: str, exported: Callable[[Tensor], Tensor], model: nn.Module, shape: tuple[int, ...], allowed: Errors
) -> Errors:
    """On a random input. Raises ValueError, with the exported model's `name`, if they are more than is allowed.

    Rounding can tip a pool's choice of maximum, or an edge threshold, on one input. A wrong model fails on all of them.
    """
    generator = torch.Generator().manual_seed(0)
    for _ in range(_ATTEMPTS):
        images = torch.rand(shape, generator=generator)
        expected = model(images)
        if not expected.isfinite().all():
            raise ValueError("the model's own output is not finite, so its weights are damaged")
        error = (exported(images) - expected).abs()
        found = Errors(error[:, :4].max().item(), error[:, 4:].max().item())
        if found.boxes <= allowed.boxes and found.scores <= allowed.scores:
            return found
    raise ValueError(
        f"on a {'×'.join(map(str, shape))} input, {name} differs from PyTorch by {found.boxes:.3g} pixels and "
        f"{found.scores:.2g} in score, where {allowed.boxes} and {allowed.scores} are allowed; nothing was written"
    )
