import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, pixel_map, restore


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    pixels = pixel_map(x.float() if x.dtype == torch.float16 else x)
    result = empty_image(n, 4 * channels, height, width, pixels.dtype)
    native.pool_pyramid_forward(input=pixels, result=result)
    return [restore(result, x)]
