from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import image
from steelblocks.ops.decode import levels_of, outputs


class Level(NamedTuple):
    boxes: Tensor
    classes: Tensor
    stride: int


def forward(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    (result,) = outputs(*tensors, strides=strides)
    levels = [Level(image(boxes), image(classes), stride) for boxes, classes, stride in levels_of(tensors, strides)]
    native.decode(levels=levels, result=result)
    return [result]
