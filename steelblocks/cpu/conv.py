from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks._torch import constant_when_compiled
from steelblocks.cpu import native
from steelblocks.cpu.tensors import dense, empty, empty_image, flat, pixel_map, restore
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.operation import needs_grad
from steelblocks.ops.window import Window, output_shape

BFLOAT16_PRODUCT = 1  # of Product in csrc/cpu/matmul.h


class Packed(NamedTuple):
    """A weight in the panels that the matrix kernel reads, and perhaps in Winograd's form too."""

    panels: Tensor
    shape: torch.Size
    groups: int
    transformed: Tensor | None = None


def unless_fp32(*tensors: Tensor | None) -> str | None:
    for tensor in tensors:
        if tensor is not None and not (tensor.dtype is torch.float32 and tensor.is_cpu):
            return "the kernels take fp32 on the CPU; in half precision torch's are the faster"
    return "under autocast torch's kernels are the faster" if torch.is_autocast_enabled("cpu") else None


@constant_when_compiled
def has_bfloat16() -> bool:
    return bool(native.has_product(product=BFLOAT16_PRODUCT))


def _unless_bfloat16(weight: Tensor, bias: Tensor | None = None, skip: Tensor | None = None) -> str | None:
    """For a bf16 input."""
    if not has_bfloat16():
        return "the processor has no AVX-512 BF16"
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is not torch.bfloat16:
        return "autocast asks for fp16"
    for tensor in (weight, bias):
        if tensor is not None and not (tensor.dtype in (torch.float32, torch.bfloat16) and tensor.is_cpu):
            return "a bf16 input needs a weight and a bias in fp32 or bf16, on the CPU"
    return None if skip is None or (skip.dtype is torch.bfloat16 and skip.is_cpu) else "the skip is not in bf16"


def refusal(
    input: Tensor, weight: Tensor, *others: Tensor | None, window: Sequence[int], groups: int, **options: Any
) -> str | None:
    _, channels, height, width = input.shape
    if window[2] > height + 16 or window[3] > width + 16:
        return "the padded bands would dwarf the map"
    if groups != 1 and not groups == channels == weight.shape[0]:
        if weight.shape[0] % groups or min(weight.shape[1], weight.shape[0] // groups) < 4:
            return "a group has fewer than 4 channels, or the groups are unequal"
        if needs_grad(input, weight, *others):
            return "only the dense and depthwise kernels have a backward pass"
        if input.dtype is torch.bfloat16 and weight.shape[1] % 2:
            return "in bf16 a group needs an even number of channels"
    return _unless_bfloat16(weight, *others) if input.dtype is torch.bfloat16 else unless_fp32(input, weight, *others)


def is_depthwise(weight: Tensor, in_channels: int) -> bool:
    return in_channels > 1 and weight.shape[:2] == (in_channels, 1)


def in_wider_groups(weight: Tensor, in_channels: int) -> Tensor:
    """Joins groups that would leave most of a vector empty. The filters get zeros for their neighbours' channels."""
    filters, channels, rows, columns = weight.shape
    groups = in_channels // channels
    width = filters // groups
    most = max(native.filter_panel_width(filters=1) // width, 1)
    joined = max(count for count in range(1, most + 1) if groups % count == 0)
    if joined == 1 or is_depthwise(weight, in_channels):
        return weight
    blocks = weight.new_zeros(groups // joined, joined, width, joined, channels, rows, columns)
    blocks.diagonal(0, 1, 3).copy_(weight.reshape(-1, joined, width, channels, rows, columns).movedim(1, -1))
    return blocks.view(filters, joined * channels, rows, columns)


def in_panels(weight: Tensor, groups: int) -> Packed:
    filters, channels, rows, columns = weight.shape
    sets = 1 if is_depthwise(weight, groups * channels) else groups
    width = native.filter_panel_width(filters=filters // sets)
    panels = empty(sets, -(-filters // sets // width), rows, columns, channels, width)
    native.pack_filters(weight=flat(weight), in_channels=groups * channels, result=panels)
    return Packed(panels, weight.shape, groups)


def as_words(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """In a narrower dtype, with the channels that fill 32 bits seen as one fp32 channel."""
    values = weight.permute(0, 2, 3, 1).to(dtype).flatten()
    return values.view(torch.float32).view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)


def transformed_size(shape: Sequence[int], weight_shape: Sequence[int], window: Sequence[int]) -> int:
    """The floats that a weight takes in Winograd's form, or 0 unless keeping that would speed up this input."""
    images, channels, height, width = shape
    if tuple(weight_shape[1:]) != (channels, 3, 3):
        return 0
    return native.transformed_filters_size(
        images=images,
        in_channels=channels,
        height=height,
        width=width,
        out_channels=weight_shape[0],
        window=Window(*window),
    )


def pack(weight: Tensor, in_channels: int, transformed_size: int = 0) -> Packed:
    weight = in_wider_groups(weight, in_channels)
    groups = in_channels // weight.shape[1]
    if weight.dtype is torch.bfloat16 and not is_depthwise(weight, in_channels):
        return in_panels(as_words(F.pad(weight, (0, 0, 0, 0, 0, weight.shape[1] % 2)), weight.dtype), groups)
    packed = in_panels(weight, groups)
    if transformed_size:
        packed = packed._replace(transformed=empty(transformed_size))
        native.transform_winograd_filters(weight=flat(weight), result=packed.transformed)
    return packed


def filters_of(weight: Tensor | Packed) -> Tensor:
    return weight.panels if isinstance(weight, Packed) else flat(weight)


def _in_whole_words(x: Tensor) -> Tensor:
    """For a dense layer, which reads bf16 channels in aligned pairs. An odd one is paired with zeros."""
    if x.dtype is not torch.bfloat16:
        return x
    (n, channels, height, width), (image, _, row, pixel) = x.shape, x.stride()
    if not (channels | image | row | pixel | x.data_ptr() // 2) % 2:
        return x
    result = empty_image(n, channels + channels % 2, height, width, x.dtype)
    native.convert(input=x, input_encoding=None, result=result, result_encoding=None)
    return result


def forward(
    input: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
    skip_first: bool = False,
) -> list[Tensor]:
    shape, pixels = output_shape(input.shape, weight.shape, window), pixel_map(input)
    result = empty_image(*shape, input.dtype)
    native.conv_forward(
        input=pixels if 1 < groups == input.shape[1] == shape[1] else _in_whole_words(pixels),
        weight=filters_of(weight),
        transformed=weight.transformed if isinstance(weight, Packed) else None,
        bias=dense(bias),
        skip=None if skip is None else pixel_map(skip),
        result=result,
        activation=ACTIVATION_CODES[activation],
        skip_first=skip_first,
        window=Window(*window),
        groups=weight.groups if isinstance(weight, Packed) else groups,
        quantisation=None,
    )
    return [restore(result, input)]


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
    skip_first: bool = False,
) -> list[Tensor | None]:
    if activation != "none":
        raise NotImplementedError(
            "the convolution's fused activation is for inference; conv2d keeps it out of autograd"
        )
    needs_input, needs_weight, needs_bias, _ = needs
    grad, weight = pixel_map(grad), flat(weight)
    grad_input = grad_weight = None
    if needs_input:
        n, channels, height, width = input.shape
        grad_input = empty_image(n, channels, height, width, input.dtype)
        words = grad if groups > 1 else _in_whole_words(grad)
        native.conv_input_grad(grad_output=words, weight=weight, grad_input=grad_input, window=Window(*window))
    if needs_weight:
        grad_weight = torch.empty_like(weight)
        native.conv_weight_grad(
            input=pixel_map(input), grad_output=grad, grad_weight=grad_weight, window=Window(*window)
        )
    return [grad_input, grad_weight, grad.sum((0, 2, 3)) if needs_bias else None, grad]
