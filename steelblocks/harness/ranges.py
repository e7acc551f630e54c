"""What INT8 needs to know of a detector, in the form that a checkpoint stores."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def _digest_of(model: nn.Module) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            total.update(name.encode() + tensor.to("cpu", torch.float32).numpy().tobytes())
    return total.hexdigest()[:16]


class StoredRanges(NamedTuple):
    """What `steelblocks.calibrate` gave, as JSON, with a digest of the only weights that it is good for."""

    weights: str
    values: dict[str, Any]

    @classmethod
    def of(cls, model: nn.Module, ranges: Mapping[str, Tensor]) -> "StoredRanges":
        def short(x: Any) -> Any:
            return [*map(short, x)] if isinstance(x, list) else float(f"{x:.3g}")

        return cls(_digest_of(model), {label: short(x.tolist()) for label, x in ranges.items()})

    def fit(self, model: nn.Module) -> bool:
        return self.weights == _digest_of(model)

    def tensors(self) -> dict[str, Tensor]:
        try:
            ranges = {label: torch.tensor(x, dtype=torch.float32) for label, x in self.values.items()}
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the checkpoint's INT8 ranges are damaged: {error!s:.200}") from error
        if not all(x.isfinite().all() for x in ranges.values()):
            raise ValueError("the checkpoint's INT8 ranges are damaged: they are not finite")
        return ranges
