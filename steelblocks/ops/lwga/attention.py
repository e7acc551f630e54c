"""Self-attention over all positions of a map, with heads 4 wide and logits scaled by 0.5.

The input's channels are all queries, then all keys, then all values, each head after head. The kernels never hold the
attention matrix. For backward they add an N×heads×5×positions fp32 tensor: each head's four outputs, and what the
back end needs to find the softmax again: the base-2 logarithm of its denominator on the CPU, its top score in Triton.
"""

import torch
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation

HEAD_WIDTH = 4


def reference(qkv: Tensor) -> list[Tensor]:
    n, channels, height, width = qkv.shape
    heads = channels // (3 * HEAD_WIDTH)
    queries, keys, values = qkv.reshape(n, 3, heads, HEAD_WIDTH, height * width).unbind(1)
    weights = ((0.5 * queries).transpose(2, 3) @ keys).softmax(3)
    return [(values @ weights.transpose(2, 3)).reshape(n, channels // 3, height, width).to(qkv.dtype)]


def saved_shape(qkv: Tensor) -> tuple[int, int, int, int]:
    n, channels, height, width = qkv.shape
    return n, channels // (3 * HEAD_WIDTH), HEAD_WIDTH + 1, height * width


def _outputs(qkv: Tensor) -> list[Tensor]:
    n, channels, height, width = qkv.shape
    saved = qkv.new_empty(saved_shape(qkv), dtype=torch.float32)
    return [empty_map(qkv, n, channels // 3, height, width), saved]


def _flops(qkv: Tensor) -> int:
    return 4 * (qkv.numel() // 3) * qkv.shape[2] * qkv.shape[3]


operation = Operation("attention", "", reference, _outputs, flops=_flops)


def attention(qkv: Tensor) -> Tensor:
    return operation(qkv)[0]
