"""activation(1×1 convolution of several maps' concatenation + bias), for inference, without making the concatenation.

The tensors are the maps, the weight and the bias. A map whose entry in `scales` is above 1 is first enlarged by that
factor, by repeating its pixels.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.conv import conv2d
from steelblocks.ops.operation import Operation, for_inference


def reference(*tensors: Any, scales: Sequence[int], activation: str) -> list[Tensor]:
    *parts, weight, bias = tensors
    parts = [x if scale == 1 else F.interpolate(x, scale_factor=scale) for x, scale in zip(parts, scales, strict=True)]
    return [conv2d(torch.cat(parts, 1), weight, bias, activation=activation)]


def result_shape(first: Tensor, weight: Tensor, scale: int) -> tuple[int, int, int, int]:
    n, _, height, width = first.shape
    return n, weight.shape[0], height * scale, width * scale


def _outputs(*tensors: Any, scales: Sequence[int], activation: str) -> list[Tensor]:
    return [empty_map(tensors[0], *result_shape(tensors[0], tensors[-2], scales[0]))]


def _flops(*tensors: Any, scales: Sequence[int], activation: str) -> int:
    n, _, height, width = result_shape(tensors[0], tensors[-2], scales[0])
    return 2 * n * height * width * tensors[-2].numel()


def _refusal(*tensors: Any, scales: Sequence[int], activation: str) -> str | None:
    *parts, weight, _ = tensors
    shape = result_shape(parts[0], weight, scales[0])
    if not all(result_shape(x, weight, scale) == shape for x, scale in zip(parts, scales, strict=True)):
        return "the enlarged maps differ in size"
    if weight.shape[1:] != (sum(x.shape[1] for x in parts), 1, 1):
        return "the weight is not that of a dense 1×1 convolution of them all"
    return for_inference(*tensors)


operation = Operation("joined_conv", "int[] scales, str activation", reference, _outputs, _refusal, _flops)
