from collections.abc import Sequence
from typing import Any

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.conv import filters_of, unless_fp32
from steelblocks.cpu.tensors import dense, empty_image, pixel_map, restore
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.joined_conv import result_shape


def refusal(*tensors: Any, **options: Any) -> str | None:
    return unless_fp32(*tensors)


def forward(*tensors: Any, scales: Sequence[int], activation: str) -> list[Tensor]:
    *parts, weight, bias = tensors
    result = empty_image(*result_shape(parts[0], weight, scales[0]))
    native.joined_conv_forward(
        parts=[*map(pixel_map, parts)],
        weight=filters_of(weight),
        bias=dense(bias),
        result=result,
        activation=ACTIVATION_CODES[activation],
        quantisation=None,
    )
    return [restore(result, parts[0])]
