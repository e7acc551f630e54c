from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.conv import unless_fp32
from steelblocks.cpu.tensors import empty_image, pixel_map, restore
from steelblocks.ops.max_pool import result_shape
from steelblocks.ops.window import flatten


def refusal(x: Tensor, **options: Any) -> str | None:
    return unless_fp32(x)


def forward(x: Tensor, **options: Any) -> list[Tensor]:
    n, channels, height, width = result_shape(x, **options)
    result = empty_image(n, channels, height, width, x.dtype)
    (rows, columns), window = options["size"], flatten(options["stride"], options["padding"], (1, 1))
    native.max_pool_forward(input=pixel_map(x), result=result, rows=rows, columns=columns, window=window)
    return [restore(result, x)]
