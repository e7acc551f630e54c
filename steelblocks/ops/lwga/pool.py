"""2×2 max-pooling at stride 2. An odd last row or column is left out, unless it is the only one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation


def pooled_size(size: int) -> int:
    """max(size // 2, 1), in a form that stays dynamic under tracing."""
    return size // 2 + 1 // size


def _whole_windows(pooled: Tensor, x: Tensor) -> Tensor:
    for axis in (2, 3):
        pooled = pooled.index_select(axis, torch.arange(pooled_size(x.shape[axis]), device=x.device))
    return pooled


def maxima_and_places(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its place as row·width + column. The first of equal values wins."""
    maxima, places = F.max_pool2d(x, 2, 2, ceil_mode=True, return_indices=True)
    return _whole_windows(maxima, x), _whole_windows(places, x)


def reference(x: Tensor) -> list[Tensor]:
    return [_whole_windows(F.max_pool2d(x, 2, 2, ceil_mode=True), x)]


def _outputs(x: Tensor) -> list[Tensor]:
    return [empty_map(x, *x.shape[:2], pooled_size(x.shape[2]), pooled_size(x.shape[3]))]


operation = Operation("pool", "", reference, _outputs)


def pool(x: Tensor) -> Tensor:
    return operation(x)[0]
