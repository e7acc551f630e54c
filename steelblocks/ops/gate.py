"""skip + value ⊙ σ(logits), on three maps of one shape: DLKA's gate fused with its skip."""

from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation


def reference(skip: Tensor, value: Tensor, logits: Tensor) -> list[Tensor]:
    return [(skip + value * logits.sigmoid()).to(skip.dtype)]


def _refusal(skip: Tensor, value: Tensor, logits: Tensor) -> str | None:
    return None if skip.dim() == 4 and skip.shape == value.shape == logits.shape else "the maps differ in shape"


operation = Operation("gate", "", reference, lambda skip, value, logits: [empty_map(skip, *skip.shape)], _refusal)


def gated_skip(skip: Tensor, value: Tensor, logits: Tensor) -> Tensor:
    """The result has the skip's dtype and memory format."""
    return operation(skip, value, logits)[0]
