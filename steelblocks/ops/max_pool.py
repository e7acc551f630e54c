"""Max-pooling for inference. torch's CPU kernel spends most of its time on where each maximum lies."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.operation import Operation, for_inference


def reference(
    x: Tensor, *, size: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> list[Tensor]:
    return [F.max_pool2d(x, list(size), list(stride), list(padding), ceil_mode=ceil_mode)]


def result_shape(
    x: Tensor, *, size: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> list[int]:
    shape = list(x.shape[:2])
    for side, taps, step, margin in zip(x.shape[2:], size, stride, padding, strict=True):
        last = (side + 2 * margin - taps + ceil_mode * (step - 1)) // step
        shape.append(last + (last * step < side + margin))  # no window starts in the padding
    return shape


def _outputs(x: Tensor, **options: Any) -> list[Tensor]:
    return [empty_map(x, *result_shape(x, **options))]


operation = Operation(
    "max_pool", "int[] size, int[] stride, int[] padding, bool ceil_mode", reference, _outputs, for_inference
)


def max_pool(x: Tensor, **options: Any) -> Tensor:
    return operation(x, **options)[0]
