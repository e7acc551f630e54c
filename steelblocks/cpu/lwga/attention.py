from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty, empty_image, readable_image, restore
from steelblocks.ops.lwga.attention import saved_shape


def forward(qkv: Tensor) -> list[Tensor]:
    n, channels, height, width = qkv.shape
    x = readable_image(qkv)
    result, saved = empty_image(n, channels // 3, height, width, x.dtype), empty(*saved_shape(qkv))
    native.attention_forward(qkv=x, result=result, saved=saved)
    return [restore(result, qkv), saved]


def backward(grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], qkv: Tensor) -> list[Tensor | None]:
    n, channels, height, width = qkv.shape
    x = readable_image(qkv)
    (saved,), grad_qkv = extras, empty_image(n, channels, height, width, x.dtype)
    native.attention_backward(qkv=x, saved=saved, grad_output=readable_image(grad, x), grad_qkv=grad_qkv)
    return [grad_qkv]
