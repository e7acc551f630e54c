"""A depthwise convolution with its epilogue, on tiles of pixels × channels. Offsets are 32-bit.

The weights may lie in any order, and are read in vectors if their channels are adjacent.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from steelblocks.layout import pitched
from steelblocks.ops.activation import ACTIVATION_CODES

from ..activation import finish
from ..division import quotient, reciprocal, whole
from ..launch import block_size, cdiv, kernel, processors
from .window import MAX_REGISTERS, Window

MAX_TAPS = 49  # they are unrolled


class WeightStrides(NamedTuple):
    channel: int
    y: int
    x: int


@kernel
def _depthwise_conv(
    result,
    input,
    weight,
    bias,
    skip,
    weight_strides,
    pitch: tl.int32,
    skip_pitch: tl.int32,
    channels: tl.int32,
    pixels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_channel_blocks: tl.int64,
    by_out_width: tl.int64,
    by_out_height: tl.int64,
    KERNEL_HEIGHT: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    VECTOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Each `by_` argument is a `reciprocal`."""
    pitch, channels = whole(pitch, VECTOR), whole(channels, VECTOR)
    block = quotient(tl.program_id(0), by_channel_blocks)
    channel = (tl.program_id(0) - block * tl.cdiv(channels, CHANNELS)) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixel = block * PIXELS + tl.arange(0, PIXELS)[:, None]
    line = quotient(pixel, by_out_width)
    image = quotient(line, by_out_height)
    top = (line - image * out_height) * WINDOW.stride_y - WINDOW.padding_y
    left = (pixel - line * out_width) * WINDOW.stride_x - WINDOW.padding_x
    corner = (image * height + top) * width + left
    input += corner * pitch + channel
    weight += channel * weight_strides.channel
    mask = (pixel < pixels) & (channel < channels)

    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < channels).to(tl.float32)
    for row in tl.static_range(KERNEL_HEIGHT):
        y = top + row * WINDOW.dilation_y
        for column in tl.static_range(KERNEL_WIDTH):
            x = left + column * WINDOW.dilation_x
            inside = mask & (y >= 0) & (y < height) & (x >= 0) & (x < width)
            offset = (row * WINDOW.dilation_y * width + column * WINDOW.dilation_x) * pitch
            values = tl.load(input + offset, inside, 0.0)
            taps = tl.load(weight + (row * weight_strides.y + column * weight_strides.x), channel < channels)
            total += values.to(tl.float32) * taps.to(tl.float32)
    if skip is not None:
        skip = tl.load(skip + (pixel * whole(skip_pitch, VECTOR) + channel), mask)
    total = finish(total, skip, ACTIVATION, SKIP_FIRST)
    tl.store(result + (pixel * channels + channel), total, mask)


def convolve(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    window: Window,
    activation: str,
    skip_first: bool = False,
) -> Tensor:
    """Fills `result`, which is channels-last."""
    images, channels, out_height, out_width = result.shape
    input, pitch = pitched(input)
    skip, skip_pitch = (None, 0) if skip is None else pitched(skip)
    pixels, tile_channels = images * out_height * out_width, block_size(channels, 1, 64)
    tile_pixels = (2048 if pixels * channels > 8192 * processors(result.device) else 1024) // tile_channels
    channel_blocks = cdiv(channels, tile_channels)
    _depthwise_conv[(cdiv(pixels, tile_pixels) * channel_blocks,)](
        result,
        input,
        weight,
        bias,
        skip,
        WeightStrides(weight.stride(0), weight.stride(2), weight.stride(3)),
        pitch=pitch,
        skip_pitch=skip_pitch,
        channels=channels,
        pixels=pixels,
        height=input.shape[2],
        width=input.shape[3],
        out_height=out_height,
        out_width=out_width,
        by_channel_blocks=reciprocal(channel_blocks),
        by_out_width=reciprocal(out_width),
        by_out_height=reciprocal(out_height),
        KERNEL_HEIGHT=weight.shape[2],
        KERNEL_WIDTH=weight.shape[3],
        WINDOW=window,
        VECTOR=math.gcd(8, channels, pitch, skip_pitch),
        ACTIVATION=ACTIVATION_CODES[activation],
        SKIP_FIRST=skip_first,
        PIXELS=tile_pixels,
        CHANNELS=tile_channels,
        num_warps=4,
        maxnreg=MAX_REGISTERS,
    )
    return result
