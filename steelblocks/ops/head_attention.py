"""YOLO11's self-attention over all positions. The kernel is for inference.

Each head owns 128 channels of the input: 32 of query, 32 of key and 64 of value. It gives 64 channels of the result.
A map of the values alone follows the result.
"""

import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map, empty_pixels
from steelblocks.ops.operation import Operation, for_inference

WIDTHS = (32, 32, 64)


def split(x: Tensor) -> tuple[Tensor, ...]:
    n, channels, height, width = x.shape
    heads = x.permute(0, 2, 3, 1).reshape(n, height * width, channels // sum(WIDTHS), sum(WIDTHS))
    return heads.transpose(1, 2).split(list(WIDTHS), 3)


def as_map(heads: Tensor, like: Tensor) -> Tensor:
    n, channels, height, width = like.shape
    return heads.transpose(1, 2).reshape(n, height, width, channels // 2).permute(0, 3, 1, 2)


def empty_values(x: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    return empty_pixels(x, n, channels // 2, height, width)


def values(x: Tensor) -> Tensor:
    heads, result = split(x)[2].transpose(1, 2), empty_values(x)
    result.permute(0, 2, 3, 1).view_as(heads).copy_(heads)
    return result


def reference(x: Tensor) -> list[Tensor]:
    query, key, value = split(x)
    return [as_map(F.scaled_dot_product_attention(query, key, value), x), as_map(value, x)]


def _outputs(x: Tensor) -> list[Tensor]:
    return [empty_map(x, x.shape[0], x.shape[1] // 2, *x.shape[2:]), empty_values(x)]


def _flops(x: Tensor) -> int:
    return 2 * x.numel() // sum(WIDTHS) * x.shape[2] * x.shape[3] * (WIDTHS[0] + WIDTHS[2])


operation = Operation("head_attention", "", reference, _outputs, for_inference, _flops)
