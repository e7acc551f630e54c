from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, image, restore


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    result = empty_image(n, 4 * channels, height, width)
    native.pool_pyramid_forward(input=image(x), result=result)
    return [restore(result, x)]
