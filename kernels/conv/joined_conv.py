"""A 1×1 convolution that reads the parts of a concatenation where they lie."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steelblocks.layout import empty_pixels
from steelblocks.ops.joined_conv import reference, result_shape
from steelblocks.ops.tuning import run_faster

from ..launch import needs_int64
from . import dense as conv_dense
from .conv import unless_alike
from .window import Window


def refusal(*tensors: Any, **options: Any) -> str | None:
    return unless_alike(*tensors)


def forward(*tensors: Any, scales: Sequence[int], activation: str) -> list[Tensor]:
    *parts, weight, bias = tensors
    shape = result_shape(parts[0], weight, scales[0])

    def concatenated() -> Tensor:
        return reference(*tensors, scales=scales, activation=activation)[0]

    def in_place() -> Tensor:
        result, dense_bias = empty_pixels(parts[0], *shape), None if bias is None else bias.contiguous()
        return conv_dense.convolve(result, parts, scales, weight, dense_bias, None, Window(), activation)

    if math.prod(shape) >= 1 << 30 or needs_int64(*tensors) or not conv_dense.takes(weight):
        return [concatenated()]
    layer = weight.shape, tuple(scales), *(x.shape[1] for x in parts)
    return [run_faster(layer, parts[0], in_place, concatenated, prefer_ours=conv_dense.is_light(shape, weight))]
