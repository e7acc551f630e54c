"""Tells whether some tensors' values have changed, by reading all of a small one and samples of a large one."""

import torch
from torch import Tensor

from steelblocks.cpu import native

stamp = native.stamp


class Digest:
    def __init__(self) -> None:
        self._calls, self._expected = native.Calls(), 0
        self._total = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._cell = self._total.numpy()

    def add(self, x: Tensor) -> None:
        """Its storage must stay where it is for as long as `holds` is called."""
        memory = x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())
        self._cell[0] = self._expected
        native.add_to_digest(memory=memory, digest=self._total)
        self._expected = self._cell[0]
        self._calls.append("add_to_digest", memory=memory, digest=self._total)

    def holds(self) -> bool:
        self._cell[0] = 0
        self._calls()
        return self._cell[0] == self._expected
