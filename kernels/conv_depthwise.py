"""A depthwise convolution with its epilogue, on tiles of pixels × channels. Offsets are 32-bit.

The weights may lie in any order, and are read in vectors if their channels are adjacent.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import pitched
from steelblocks.ops.activation import ACTIVATION_CODES

from .activation import activate
from .division import quotient, reciprocal, whole
from .launch import block_size, cdiv, processors

MAX_TAPS = 49  # they are unrolled
_SIZES = ["pitch", "skip_pitch", "channels", "pixels", "height", "width", "out_height", "out_width"]


@triton.jit(do_not_specialize=[*_SIZES, "per_tile", "per_row", "per_image"])
def _depthwise_conv(
    result,
    source,
    weight,
    bias,
    skip,
    weight_strides,
    pitch,
    skip_pitch,
    channels,
    pixels,
    height,
    width,
    out_height,
    out_width,
    per_tile,
    per_row,
    per_image,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WINDOW: tl.constexpr,
    VECTOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """`ROWS` and `COLUMNS` count taps. `WINDOW` is the stride, the padding and the dilation."""
    pitch, channels = whole(pitch, VECTOR), whole(channels, VECTOR)
    block = quotient(tl.program_id(0), per_tile)
    channel = (tl.program_id(0) - block * tl.cdiv(channels, CHANNELS)) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixel = block * PIXELS + tl.arange(0, PIXELS)[:, None]
    line = quotient(pixel, per_row)
    image = quotient(line, per_image)
    top = (line - image * out_height) * WINDOW[0] - WINDOW[2]
    left = (pixel - line * out_width) * WINDOW[1] - WINDOW[3]
    corner = (image * height + top) * width + left
    source += corner * pitch + channel
    weight += channel * weight_strides[0]
    exists = (pixel < pixels) & (channel < channels)

    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    if bias is not None:
        total += tl.load(bias + channel, channel < channels).to(tl.float32)
    for row in tl.static_range(ROWS):
        y = top + row * WINDOW[4]
        for column in tl.static_range(COLUMNS):
            x = left + column * WINDOW[5]
            inside = exists & (y >= 0) & (y < height) & (x >= 0) & (x < width)
            values = tl.load(source + (row * WINDOW[4] * width + column * WINDOW[5]) * pitch, inside, 0.0)
            taps = tl.load(weight + (row * weight_strides[1] + column * weight_strides[2]), channel < channels)
            total += values.to(tl.float32) * taps.to(tl.float32)
    total = activate(total, ACTIVATION)
    if skip is not None:
        total += tl.load(skip + (pixel * whole(skip_pitch, VECTOR) + channel), exists).to(tl.float32)
    tl.store(result + (pixel * channels + channel), total, exists)


def choose_tile(pixels: int, channels: int, processors: int) -> tuple[int, int, int]:
    """Pixels, channels and warps."""
    columns = block_size(channels, 1, 64)
    return (2048 if pixels * channels > 8192 * processors else 1024) // columns, columns, 4


def convolve(
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    window: Sequence[int],
    activation: str,
) -> Tensor:
    """Fills `result`, which is channels-last."""
    n, channels, out_height, out_width = result.shape
    input, pitch = pitched(input)
    skip, skip_pitch = (None, 0) if skip is None else pitched(skip)
    pixels = n * out_height * out_width
    rows, columns, warps = choose_tile(pixels, channels, processors(result.device))
    _depthwise_conv[(cdiv(pixels, rows) * cdiv(channels, columns),)](
        result,
        input,
        weight,
        bias,
        skip,
        (weight.stride(0), *weight.stride()[2:]),
        pitch,
        skip_pitch,
        channels,
        pixels,
        *input.shape[2:],
        out_height,
        out_width,
        *map(reciprocal, (cdiv(channels, columns), out_width, out_height)),
        *weight.shape[2:],
        tuple(window),
        math.gcd(8, channels, pitch, skip_pitch),
        ACTIVATION_CODES[activation],
        rows,
        columns,
        num_warps=warps,
    )
    return result
