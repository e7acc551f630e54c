"""activation(convolution + bias) + skip.

The CPU kernels take dense and depthwise weights in fp32. On a GPU the convolution is torch's, and in inference a Triton
kernel does all that follows it in one pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.operation import Operation, needs_grad
from steelblocks.ops.window import output_size


def add_epilogue(sums: Tensor, activation: str, skip: Tensor | None) -> Tensor:
    result = ACTIVATIONS[activation](sums)
    return result if skip is None else result + skip


def reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, skip: Tensor | None, *, activation: str, **window: Any
) -> list[Tensor]:
    return [add_epilogue(F.conv2d(input, weight, bias, **window), activation, skip)]


def result_shape(input: Tensor, weight: Tensor, *, groups: int, activation: str, **window: Any) -> tuple[int, ...]:
    return input.shape[0], weight.shape[0], *output_size(input, weight, **window)


def _outputs(input: Tensor, weight: Tensor, *_: Tensor | None, **options: Any) -> list[Tensor]:
    return [empty_map(input, *result_shape(input, weight, **options))]


def _flops(input: Tensor, weight: Tensor, *_: Tensor | None, **options: Any) -> int:
    n, _channels, height, width = result_shape(input, weight, **options)
    return 2 * n * height * width * weight.numel()


def takes_fp32(*tensors: Tensor | None) -> bool:
    """True if the CPU kernels take these. In half precision, and under autocast, torch's convolution is the faster."""
    for tensor in tensors:
        if tensor is not None and not (tensor.dtype is torch.float32 and tensor.is_cpu):
            return False
    return not torch.is_autocast_enabled("cpu")


def _supports(
    backend: str, input: Tensor, weight: Tensor, bias: Tensor | None, skip: Tensor | None, **options: Any
) -> bool:
    """Wrong arguments go to torch, for its error messages."""
    if input.dim() != 4:
        return False
    shape, groups = result_shape(input, weight, **options), options["groups"]
    if backend == "cpu":
        suits = takes_fp32(input, weight, bias, skip) and (groups == 1 or groups == input.shape[1] == shape[1])
    else:
        suits = (options["activation"] != "none" or skip is not None) and not needs_grad(input, weight, bias, skip)
        suits = suits and not torch.is_autocast_enabled("cpu" if input.is_cpu else "cuda")
    return (
        suits
        and input.shape[1] == weight.shape[1] * groups
        and shape[1] > 0
        and shape[2] > 0
        and shape[3] > 0
        and (bias is None or (bias.shape == shape[1:2] and bias.device == input.device))
        and (skip is None or (skip.shape, skip.dtype, skip.device) == (shape, input.dtype, input.device))
    )


operation = Operation(
    "conv",
    "int[] stride, int[] padding, int[] dilation, int groups, str activation",
    reference,
    _outputs,
    _supports,
    _flops,
)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    activation: str = "none",
    skip: Tensor | None = None,
) -> Tensor:
    if activation != "none" and needs_grad(input, weight, bias, skip):  # saving the sums beats recomputing them
        return add_epilogue(conv2d(input, weight, bias, stride, padding, dilation, groups), activation, skip)
    return operation(
        input,
        weight,
        bias,
        skip,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
    )[0]
