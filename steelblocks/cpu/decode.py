from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import image
from steelblocks.ops.decode import levels_of, outputs


def forward(*tensors: Tensor, strides: Sequence[int]) -> list[Tensor]:
    (result,) = outputs(*tensors, strides=strides)
    start = 0
    for box, logits, stride in levels_of(tensors, strides):
        end = start + box.shape[2] * box.shape[3]
        native.decode_level(image(box), image(logits), result[:, :, None, start:end], stride)
        start = end
    return [result]
