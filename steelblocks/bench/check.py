"""Whether an answer is right. An answer is a result, followed by any gradients.

fp32 has fixed tolerances. In half precision the error that rounding makes differs a hundredfold from tensor to tensor,
so each is held to twice the error that torch itself makes there in that precision.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

import steelblocks

FP32_RESULT, FP32_GRADIENT = 1e-4, 1e-2
HALF_MARGIN = 1.5e-3  # a few roundings that torch does not make, such as that of a folded weight
MOST_TORCH_ERROR = 0.1  # beyond this, torch's own error excuses no more


class WrongResultError(RuntimeError):
    """A step's answer is too far from the reference's for its time to mean anything."""


def relative_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The norm of the difference over that of `expected` or `floor`; infinite for a NaN or another shape."""
    if actual.shape != expected.shape:
        return math.inf
    error = float((actual.detach().float() - expected).norm() / expected.norm().clamp(min=floor))
    return math.inf if math.isnan(error) else error


@contextmanager
def exact_reference() -> Iterator[None]:
    """The reference back end, without the TF32 that cuDNN would use for fp32."""
    with steelblocks.use_backend("reference"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def _named(answer: Sequence[Tensor]) -> dict[str, Tensor]:
    """A detector's centres, sizes and scores differ in scale, so one norm would hide the last."""
    result, *gradients = answer
    parts = {"the result": result}
    if result.dim() == 3:
        parts = {"the box centres": result[:, :2], "the box sizes": result[:, 2:4], "the scores": result[:, 4:]}
    return parts | {f"gradient {index}": gradient for index, gradient in enumerate(gradients)}


class Expected(NamedTuple):
    """
    Attributes:
        exact: The reference's answer in fp32.
        rounded: Its answer in the half precision that is being checked, if one is.
        pixels: How many the gradients are summed over. Rounding can move a maximum, or take a sample across a pixel's
            edge, in our answer and not in torch's. One such jump moves a gradient by up to 1 / √pixels.
    """

    exact: Sequence[Tensor]
    rounded: Sequence[Tensor] | None = None
    pixels: float = math.inf

    def check(self, name: str, answer: Sequence[Tensor], tolerance: float | None = None) -> float:
        """The largest relative error in `answer`, which may leave the gradients out.

        Raises:
            WrongResultError: If one is beyond its own tolerance, or the given one.
        """
        exact, rounded = _named(self.exact), self.rounded and _named(self.rounded)
        # A bias in front of a BatchNorm has the gradient 0, plus noise on the scale of the other gradients.
        noise = max((float(gradient.norm()) for gradient in self.exact[1:]), default=0) / 100
        errors = []
        for what, actual in _named(answer).items():
            is_gradient = what.startswith("gradient")
            floor, most = (noise, FP32_GRADIENT) if is_gradient else (0, FP32_RESULT)
            if rounded:
                theirs = min(relative_error(rounded[what], exact[what], floor), MOST_TORCH_ERROR)
                most = 2 * theirs + HALF_MARGIN + is_gradient / math.sqrt(self.pixels)
            errors.append(relative_error(actual, exact[what], floor))
            if errors[-1] > (most := tolerance or most):
                raise WrongResultError(f"{name}: an error of {errors[-1]:.1e} in {what}, where {most:.1e} is allowed")
        return max(errors)
