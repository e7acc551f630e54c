"""A map concatenated with three successive 5×5 max-pools of itself. The Triton kernel is for inference."""

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation


def reference(x: Tensor) -> list[Tensor]:
    levels = [x]
    for _ in range(3):
        levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
    return [torch.cat(levels, 1)]


def _outputs(x: Tensor) -> list[Tensor]:
    return [empty_map(x, x.shape[0], 4 * x.shape[1], *x.shape[2:])]


operation = Operation("pool_pyramid", "", reference, _outputs)


def pool_pyramid(x: Tensor) -> Tensor:
    return operation(x)[0]
