"""A concatenation that has not been made."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Joined(NamedTuple):
    """Maps that stand for their concatenation along the channels, each first enlarged by its scale.

    The folded 1×1 convolutions of a deployed model read the parts where they lie.
    """

    parts: Sequence[Tensor]
    scales: Sequence[int]
