"""x, with `values` added at the places of the maxima that `pool(x)` takes. The places are found again, not stored."""

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.lwga.pool import maxima_and_places
from steelblocks.ops.operation import Operation
from steelblocks.tracing import is_exporting


def _spread_by_comparing(x: Tensor, values: Tensor) -> Tensor:
    """Without MaxPool's indices, which TensorRT refuses."""
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[2:])

    def enlarged(pooled: Tensor) -> Tensor:
        return pooled.index_select(2, rows // 2).index_select(3, columns // 2)

    def is_largest(scores: Tensor) -> Tensor:
        return scores == enlarged(F.max_pool2d(scores, 2, 2, ceil_mode=True))

    row_in_window, column_in_window = rows - rows // 2 * 2, columns - columns // 2 * 2
    precedence = (4 - 2 * row_in_window[:, None] - column_in_window).to(x.dtype)
    is_first = is_largest(is_largest(x).to(x.dtype) * precedence)
    return is_first.to(x.dtype) * enlarged(F.pad(values, (0, 1, 0, 1)))  # an odd last row or column reads the zeros


def reference(x: Tensor, values: Tensor) -> list[Tensor]:
    if is_exporting():
        return [x + _spread_by_comparing(x.detach(), values.to(x.dtype))]
    places = maxima_and_places(x.detach())[1]
    spread = torch.zeros_like(x.flatten(2)).scatter(2, places.flatten(2), values.to(x.dtype).flatten(2))
    return [x + spread.reshape(x.shape)]


operation = Operation("unpool", "", reference, lambda x, values: [empty_map(x, *x.shape)])


def add_unpooled(x: Tensor, values: Tensor) -> Tensor:
    return operation(x, values)[0]
