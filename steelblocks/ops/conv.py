"""activation(convolution + bias) + skip, or with `skip_first`, activation(convolution + bias + skip).

The CPU kernels take dense and depthwise weights in fp32, and other groups in inference. The Triton kernels are for
inference, and leave a bare convolution to torch. Each back end also has `pack(weight, in_channels)`, whose result its
`forward` reads sooner than the weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.operation import Operation, needs_grad
from steelblocks.ops.window import output_shape


def add_epilogue(sums: Tensor, activation: str, skip: Tensor | None, skip_first: bool = False) -> Tensor:
    if skip is not None and skip_first:
        sums, skip = sums + skip, None
    result = ACTIVATIONS[activation](sums)
    return result if skip is None else result + skip


def convolve_by_torch(input: Tensor, weight: Tensor, bias: Tensor | None, window: Sequence[int], groups: int) -> Tensor:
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


def takes_fp32(*tensors: Tensor | None) -> bool:
    """True if the CPU kernels take these. In half precision, and under autocast, torch's convolution is the faster."""
    for tensor in tensors:
        if tensor is not None and not (tensor.dtype is torch.float32 and tensor.is_cpu):
            return False
    return not torch.is_autocast_enabled("cpu")


def takes_as_is(first: Tensor, *others: Tensor | None) -> bool:
    """True if the Triton kernels take these: one dtype and device, with no gradient or autocast."""
    if needs_grad(first, *others) or torch.is_autocast_enabled("cpu" if first.is_cpu else "cuda"):
        return False
    return all(t is None or (t.dtype, t.device) == (first.dtype, first.device) for t in others)


def _supports(
    backend: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
    skip_first: bool = False,
) -> bool:
    """Wrong arguments go to torch, for its error messages."""
    sizes, filters = input.shape, weight.shape
    if len(sizes) != 4 or sizes[1] != filters[1] * groups:
        return False
    if activation != "none" and needs_grad(input, weight, bias, skip):  # the kernels do not keep its input
        return False
    if backend == "cpu":
        if window[2] > sizes[2] + 16 or window[3] > sizes[3] + 16:  # the padded bands would dwarf the map
            return False
        if not takes_fp32(input, weight, bias, skip):
            return False
        is_grouped = groups != 1 and not groups == sizes[1] == filters[0]
        is_thin = filters[0] % groups or min(filters[1], filters[0] // groups) < 4
        if is_grouped and (is_thin or needs_grad(input, weight, bias, skip)):
            return False
    elif (activation == "none" and bias is None and skip is None) or not takes_as_is(input, weight, bias, skip):
        return False
    shape = output_shape(sizes, filters, window)
    fits = (bias is None or bias.numel() == shape[1]) and (skip is None or skip.shape == shape)
    return fits and shape[1] > 0 and shape[2] > 0 and shape[3] > 0


operation = Operation(
    "conv", "int[] window, int groups, str activation, bool skip_first=False", reference, _outputs, _supports, _flops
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
    return operation(input, weight, bias, skip, window=window, groups=groups, activation=activation)[0]
