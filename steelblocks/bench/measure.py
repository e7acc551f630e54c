"""The time that a step takes, and the memory that it saves for backward."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def median_seconds(step: Callable[[], object], budget: float) -> float:
    """The median over as many calls as fit in `budget` seconds, and at least one. The caller warms the step up."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fastest(steps: Sequence[Callable[[], object]]) -> int:
    """The index of the step that is quickest once it is warm."""
    for step in steps:
        step()
    return min(range(len(steps)), key=lambda index: median_seconds(steps[index], 0.15))


class SavedMemory(torch.autograd.graph.saved_tensors_hooks):
    """Counts the bytes that autograd keeps inside the `with` block, each storage once."""

    def __init__(self) -> None:
        sizes: dict[int, int] = {}

        def pack(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        super().__init__(pack, lambda tensor: tensor)
        self._sizes = sizes

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())
