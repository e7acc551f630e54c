from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, image, restore
from steelblocks.ops.head_attention import values


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    result = empty_image(n, channels // 2, height, width)
    native.head_attention_forward(input=image(x), result=result)
    return [restore(result, x), values(x)]
