from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty, empty_image, image, restore
from steelblocks.ops.lwga.attention import saved_shape


def forward(qkv: Tensor) -> list[Tensor]:
    n, channels, height, width = qkv.shape
    result, saved = empty_image(n, channels // 3, height, width), empty(*saved_shape(qkv))
    native.attention_forward(qkv=image(qkv), result=result, saved=saved)
    return [restore(result, qkv), saved]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], qkv: Tensor) -> list[Tensor | None]:
    n, channels, height, width = qkv.shape
    (saved,), grad_qkv = extras, empty_image(n, channels, height, width)
    native.attention_backward(qkv=image(qkv), saved=saved, grad_output=image(grad), grad_qkv=grad_qkv)
    return [grad_qkv]
