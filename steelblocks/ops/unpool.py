"""x, with `values` added at the places of the maxima that `pool(x)` takes. The places are found again, not stored."""

import torch
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation
from steelblocks.ops.pool import maxima_and_places


def reference(x: Tensor, values: Tensor) -> list[Tensor]:
    places = maxima_and_places(x.detach())[1]
    spread = torch.zeros_like(x.flatten(2)).scatter(2, places.flatten(2), values.to(x.dtype).flatten(2))
    return [x + spread.reshape(x.shape)]


operation = Operation("unpool", "", reference, lambda x, values: [empty_map(x, *x.shape)])


def add_unpooled(x: Tensor, values: Tensor) -> Tensor:
    return operation(x, values)[0]
