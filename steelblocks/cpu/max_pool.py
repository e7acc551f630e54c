from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty_image, image, restore
from steelblocks.ops.max_pool import result_shape


def forward(x: Tensor, **options: Any) -> list[Tensor]:
    result = empty_image(*result_shape(x, **options))
    native.max_pool_forward(image(x), result, *options["size"], *options["stride"], *options["padding"], 1, 1)
    return [restore(result, x)]
