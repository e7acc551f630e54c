"""activation(convolution + bias) + skip, or with `skip_first`, activation(convolution + bias + skip).

The CPU kernels take dense and depthwise weights in fp32 or bf16, and other groups in inference. On the CPU an fp32
weight and bias also serve a bf16 input, so that autocast need not copy them. The Triton kernels are for inference, and
leave a bare convolution to torch. Each back end also has `pack(weight, in_channels)`, whose result its `forward` reads
sooner than the weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.operation import Operation, autocast, needs_grad
from steelblocks.ops.window import output_shape


def add_epilogue(sums: Tensor, activation: str, skip: Tensor | None, skip_first: bool = False) -> Tensor:
    if skip is not None and skip_first:
        sums, skip = sums + skip, None
    result = ACTIVATIONS[activation](sums)
    return result if skip is None else result + skip


def convolve_by_torch(input: Tensor, weight: Tensor, bias: Tensor | None, window: Sequence[int], groups: int) -> Tensor:
    if input.is_cpu and input.dtype is torch.bfloat16 and weight.dtype is torch.float32:
        weight, bias = weight.bfloat16(), None if bias is None else bias.bfloat16()
    return F.conv2d(input, weight, bias, window[0:2], window[2:4], window[4:6], groups)


def reference(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
    skip_first: bool = False,
) -> list[Tensor]:
    return [add_epilogue(convolve_by_torch(input, weight, bias, window, groups), activation, skip, skip_first)]


def _outputs(input: Tensor, weight: Tensor, *_: Tensor | None, window: Sequence[int], **options: Any) -> list[Tensor]:
    return [empty_map(input, *output_shape(input.shape, weight.shape, window))]


def _flops(input: Tensor, weight: Tensor, *_: Tensor | None, window: Sequence[int], **options: Any) -> int:
    n, _channels, height, width = output_shape(input.shape, weight.shape, window)
    return 2 * n * height * width * weight.numel()


def _refusal(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
    skip_first: bool = False,
) -> str | None:
    """Wrong arguments go to torch, for its error messages."""
    sizes, filters = input.shape, weight.shape
    if len(sizes) != 4 or sizes[1] != filters[1] * groups:
        return "the input is not a batch of maps with the weight's channels"
    if activation != "none" and needs_grad(input, weight, bias, skip):
        return "the kernels do not keep an activation's input for its gradient"
    shape = output_shape(sizes, filters, window)
    if (bias is not None and bias.numel() != shape[1]) or (skip is not None and skip.shape != shape):
        return "the bias or the skip has another shape than the result"
    return None if shape[1] > 0 and shape[2] > 0 and shape[3] > 0 else "the result is empty"


operation = Operation(
    "conv", "int[] window, int groups, str activation, bool skip_first=False", reference, _outputs, _refusal, _flops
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
    if activation != "none" and needs_grad(input, weight, bias, skip):
        return add_epilogue(conv2d(input, weight, bias, stride, padding, dilation, groups), activation, skip)
    window = (*stride, *padding, *dilation)
    if input.is_cpu and input.dtype is not torch.bfloat16:
        input = autocast(input)
    return operation(input, weight, bias, skip, window=window, groups=groups, activation=activation)[0]
