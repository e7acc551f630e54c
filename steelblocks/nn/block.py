"""How blocks start: resetting one, and layers whose parameters start at given values."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


class Block(nn.Module):
    def reset_parameters(self) -> None:
        """Starts every layer afresh, with the values that the constructor would give from the same seed."""
        for layer in self.modules():
            if not isinstance(layer, Block) and hasattr(layer, "reset_parameters"):
                layer.reset_parameters()  # type: ignore[operator]


class Start:
    """One layer's `reset_parameters`, which then fills some parameters with constants.

    Hosts reset modules in any order, so a parent cannot do this. A subclass would be lost on all that goes by a
    layer's exact type.
    """

    def __init__(self, layer: nn.Module, values: dict[str, float]) -> None:
        self.layer: Any = weakref.ref(layer)
        self.values = values

    def fill(self) -> None:
        for name, value in self.values.items():
            nn.init.constant_(getattr(self.layer(), name), value)

    def __call__(self) -> None:
        type(self.layer()).reset_parameters(self.layer())
        self.fill()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Start) and self.values == other.values

    def __reduce__(self) -> tuple[Any, ...]:
        return Start, (self.layer(), self.values)


def start_at(layer: nn.Module, **values: float) -> None:
    """Fills the named parameters, now and whenever the layer is reset."""
    start = vars(layer)["reset_parameters"] = Start(layer, values)
    start.fill()


@torch.no_grad()
def fill_with(parameter: Any, values: Tensor) -> None:
    """`parameter.copy_(values)`, also where FSDP has left this process only a shard."""
    if hasattr(parameter, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(values)
