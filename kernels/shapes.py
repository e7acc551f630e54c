"""A kernel takes its sizes from one tensor and trusts the others, where torch's layers would raise an error."""

from collections.abc import Sequence

from torch import Tensor


def require_shape(name: str, shape: Sequence[int], *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)} to fit the other layers, got {tuple(tensor.shape)}"
            )
