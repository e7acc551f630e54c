from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, flat, image, restore
from steelblocks.ops.lwga.lwga import MODES

_MOST_TENSORS = 47
_LOCAL_WEIGHT = 16  # the one large tensor that a channels-last model does not hold contiguous


def forward(x: Tensor, *tensors: Any, mode: str, eps: Sequence[float]) -> list[Tensor]:
    n, channels, height, width = x.shape
    result = empty_image(n, channels, height, width)
    layers = [
        tensor if tensor is None else flat(tensor) if index == _LOCAL_WEIGHT else tensor.contiguous()
        for index, tensor in enumerate(tensors)
    ]
    native.lwga_forward(image(x), result, MODES.index(mode), *eps, *layers, *[None] * (_MOST_TENSORS - len(layers)))
    return [restore(result, x)]
