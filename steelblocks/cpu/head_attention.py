from torch import Tensor

from steelblocks.cpu.matrices import attention
from steelblocks.cpu.tensors import image, restore
from steelblocks.ops.head_attention import WIDTHS, as_map, split, values


def forward(x: Tensor) -> list[Tensor]:
    query, key, value = split(image(x))
    return [restore(as_map(attention(query, key, value, WIDTHS[0] ** -0.5), x), x), values(x)]
