"""Convolution for inference on maps in bf16 or in 8-bit codes, which `ops.quantise` describes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.cpu import conv, native
from steelblocks.cpu.tensors import dense, empty_image, pixel_map
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.folding import Filters
from steelblocks.ops.quantise import quantised
from steelblocks.ops.window import Window

_VNNI, _PAIRS = 2, 3  # of Product in csrc/cpu/matmul.h
ALIGNMENT = 4  # of a dense layer's channels: the matrix kernel reads 32 bits at a time


def has_products(dtype: torch.dtype) -> bool:
    """True if the processor multiplies bf16, or uint8, faster than fp32."""
    return conv.has_bfloat16() if dtype == torch.bfloat16 else bool(native.has_product(product=_PAIRS))


def has_vnni() -> bool:
    return bool(native.has_product(product=_VNNI))


class Quantisation(NamedTuple):
    input_encoding: Tensor | None
    skip_encoding: Tensor | None
    result_encoding: Tensor | None
    scale: Tensor | None
    use_vnni: bool


class Prepared(NamedTuple):
    weight: conv.Packed
    bias: Tensor | None
    scale: Tensor | None = None
    use_vnni: bool = False
    winograd: bool = False


def suits_winograd(shape: Sequence[int], in_channels: int, size: Sequence[int], window: Window) -> bool:
    """For a dense layer in bf16 whose result has that shape. Its filters grow by 7/9, which the patches must repay."""
    images, filters, height, width = shape
    is_plain = tuple(size) == (3, 3) and window.stride_y * window.stride_x * window.dilation_y * window.dilation_x == 1
    patches = images * -(-height // 2) * -(-width // 2)
    return is_plain and min(in_channels, filters) >= 32 and 12 <= patches <= images * height * width // 3


def _in_winograd_form(weight: Tensor) -> Tensor:
    """The 4×4 planes of F(2×2, 3×3)."""
    transform = weight.new_tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    return transform @ weight @ transform.T


def prepare(
    filters: Filters, in_channels: int, dtype: torch.dtype, encoding: Tensor | None, winograd: bool = False
) -> Prepared:
    """For an input in `dtype`, which has zeros up to a whole number of words. A depthwise layer stays in fp32."""
    weight, bias, scale, use_vnni = filters.weight.float(), dense(filters.bias), None, has_vnni()
    if conv.is_depthwise(weight, in_channels):
        return Prepared(conv.pack(weight, in_channels), bias)
    weight = conv.in_wider_groups(weight, in_channels)
    if padding := -in_channels % ALIGNMENT:
        weight, in_channels = F.pad(weight, (0, 0, 0, 0, 0, padding)), in_channels + padding
    if encoding is not None:
        (weight, bias), scale = quantised(Filters(weight, bias), encoding, 127 if use_vnni else 64)
    weight = _in_winograd_form(weight) if winograd else weight
    words = conv.as_words(weight, torch.int8 if dtype == torch.uint8 else dtype)
    return Prepared(conv.in_panels(words, in_channels // weight.shape[1]), bias, scale, use_vnni, winograd)


def convert(
    x: Tensor, encoding: Tensor | None, dtype: torch.dtype, result_encoding: Tensor | None, channels: int
) -> Tensor:
    """Channels-last, with zeros in any further channels."""
    is_image = channels == ALIGNMENT and x.dtype == torch.float32 and x.stride(3) == 1  # the kernel reads its planes
    result = empty_image(len(x), channels, x.shape[2], x.shape[3], dtype)
    native.convert(
        input=x if is_image else pixel_map(x), input_encoding=encoding, result=result, result_encoding=result_encoding
    )
    return result


def convolve(
    parts: Sequence[Tensor],
    layer: Prepared,
    skip: Tensor | None,
    encodings: tuple[Tensor | None, Tensor | None, Tensor | None],
    *,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    window: Sequence[int] | None,
    activation: str,
    skip_first: bool,
) -> Tensor:
    """Without a window it is a 1×1 convolution of joined parts. The encodings are the input's, skip's and result's."""
    result = empty_image(*shape, dtype)
    shared: dict[str, object] = {
        "weight": layer.weight.panels,
        "bias": layer.bias,
        "result": result,
        "activation": ACTIVATION_CODES[activation],
        "quantisation": Quantisation(*encodings, layer.scale, layer.use_vnni),
    }
    if window is None:
        native.joined_conv_forward(parts=[*map(pixel_map, parts)], **shared)
        return result
    shared |= {"input": pixel_map(parts[0]), "window": Window(*window), "skip_first": skip_first}
    shared["skip"] = None if skip is None else pixel_map(skip)
    if layer.winograd:
        native.winograd_conv_forward(**shared)
    else:
        native.conv_forward(transformed=None, groups=layer.weight.groups, **shared)
    return result
