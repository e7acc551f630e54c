"""A dense convolution in half precision, as a product of pixels × depth by depth × filters, with its epilogue.

The depth counts taps and then channels, as a channels-last weight does, so narrow maps fill a tile too. A 1×1
convolution may read several parts. Sizes are run-time values, so that layers share compiled kernels; all that is
compiled in is the length of the vectors that they divide into. Offsets are 32-bit.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import pitched
from steelblocks.ops.activation import ACTIVATION_CODES

from ..activation import finish
from ..division import quotient, reciprocal, whole
from ..dot import dot
from ..launch import block_size, cdiv, kernel, processors
from .window import MAX_REGISTERS, Window


class Part(NamedTuple):
    """One of the maps that are read. Its sizes are compiled in if it is read a value at a time."""

    pointer: Tensor
    pitch: Any
    channels: Any
    scale: tl.constexpr


class Taps(NamedTuple):
    """What is compiled in of a window."""

    kernel_width: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int


@triton.jit
def _read_window(
    part, corner, top, left, k, depth, by_tap_vectors, height, width, TAPS: tl.constexpr, VECTOR: tl.constexpr
):
    """Element `k` of the windows that start at (top, left), which is pixel `corner` of the batch."""
    tap = k // part.channels if VECTOR == 1 else quotient(k // VECTOR, by_tap_vectors)
    down, across = tap // TAPS.kernel_width * TAPS.dilation_y, tap % TAPS.kernel_width * TAPS.dilation_x
    pitch = whole(part.pitch, VECTOR)
    offset = (down * width + across) * pitch - tap * whole(part.channels, VECTOR) + k
    y, x = (top + tl.where(k < depth, down, 1 << 30)).to(tl.uint32), (left + across).to(tl.uint32)
    inside = (y < tl.cast(height, tl.uint32)) & (x < tl.cast(width, tl.uint32))
    return tl.load(part.pointer + (corner * pitch + offset), inside, 0.0)


@triton.jit
def _source_pixel(scale: tl.constexpr, pixel, width, by_width):
    """The pixel of a smaller map that is repeated at `pixel`."""
    if scale != 1:
        row = quotient(pixel, by_width)
        pixel = row // scale * (width // scale) + (pixel - row * width) // scale
    return pixel


@triton.jit
def _read_parts(parts, pixel, k, depth, width, by_width, VECTOR: tl.constexpr):
    """Channel `k` of the parts' concatenation."""
    source = parts[0].pointer + k
    offset = _source_pixel(parts[0].scale, pixel, width, by_width) * whole(parts[0].pitch, VECTOR)
    start = 0
    for index in tl.static_range(1, len(parts)):
        start += whole(parts[index - 1].channels, VECTOR)
        later = k // VECTOR >= start // VECTOR
        source = tl.where(later, parts[index].pointer + (k - start), source)
        own = _source_pixel(parts[index].scale, pixel, width, by_width) * whole(parts[index].pitch, VECTOR)
        offset = tl.where(later, own, offset)
    source += offset
    if VECTOR > 1:  # a choice between pointers halves the alignment that Triton sees
        source = tl.multiple_of(source, (2, 2 * VECTOR))
    return tl.load(source, k < depth, 0.0)


@kernel
def _dense_conv(
    result,
    parts,
    weight,
    bias,
    skip,
    skip_pitch: tl.int32,
    pixels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    stride_y: tl.int32,
    stride_x: tl.int32,
    depth,
    filters: tl.int32,
    by_filter_blocks: tl.int64,
    by_out_width: tl.int64,
    by_out_height: tl.int64,
    by_tap_vectors: tl.int64,
    TAPS: tl.constexpr,
    VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SKIP_FIRST: tl.constexpr,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each `by_` argument is a `reciprocal`. `TAPS` is None for a 1×1 convolution."""
    depth, filters = whole(depth, VECTOR), whole(filters, OUT_VECTOR)
    row_block = quotient(tl.program_id(0), by_filter_blocks)
    column_block = tl.program_id(0) - row_block * tl.cdiv(filters, FILTERS)
    rows, columns = row_block * PIXELS + tl.arange(0, PIXELS), column_block * FILTERS + tl.arange(0, FILTERS)
    pixel = tl.minimum(rows, pixels - 1)[:, None]
    if TAPS is not None:
        line = quotient(pixel, by_out_width)
        image = quotient(line, by_out_height)
        top = (line - image * out_height) * stride_y - TAPS.padding_y
        left = (pixel - line * out_width) * stride_x - TAPS.padding_x
        corner = (image * height + top) * width + left
    weight += tl.minimum(columns, filters - 1)[None, :] * depth
    mask = (rows < pixels)[:, None] & (columns < filters)[None, :]

    if bias is not None:
        bias_row = tl.load(bias + columns, columns < filters)
    if skip is not None:
        skip = tl.load(skip + (rows[:, None] * whole(skip_pitch, OUT_VECTOR) + columns[None, :]), mask)
    total = tl.zeros((PIXELS, FILTERS), tl.float32)
    for start in range(0, depth, DEPTH):
        elements = start + tl.arange(0, DEPTH)
        k = elements[None, :]
        if TAPS is None:
            values = _read_parts(parts, pixel, k, depth, width, by_out_width, VECTOR)
        else:
            values = _read_window(parts[0], corner, top, left, k, depth, by_tap_vectors, height, width, TAPS, VECTOR)
        weights = tl.load(weight + elements[:, None], (elements < depth)[:, None], 0.0)
        total = dot(values, weights, total, result.dtype.element_ty, "ieee")
    if bias is not None:
        total += bias_row.to(tl.float32)[None, :]
    total = finish(total, skip, ACTIVATION, SKIP_FIRST)
    tl.store(result + (rows[:, None] * filters + columns[None, :]), total, mask)


class Tile(NamedTuple):
    pixels: int
    filters: int
    depth: int
    warps: int
    stages: int


def choose_tile(pixels: int, filters: int, depth: int, vector: int, processors: int) -> Tile:
    if vector < 8:
        return Tile(pixels=128, filters=block_size(filters, 16, 32), depth=32, warps=4, stages=1)
    columns = block_size(filters, 16, 128)
    if cdiv(pixels, 128) * cdiv(filters, columns) >= 2 * processors:
        warps = 8 if columns == 128 else 4
        return Tile(pixels=128, filters=columns, depth=32 if depth < 256 else 64, warps=warps, stages=3)
    for widest in (64, 32):
        if cdiv(pixels, 64) * cdiv(filters, widest) >= 0.7 * processors:
            return Tile(pixels=64, filters=min(columns, widest), depth=64, warps=4, stages=4)
    return Tile(pixels=32, filters=min(columns, 32), depth=128, warps=4, stages=4)


def takes(weight: Tensor) -> bool:
    return weight.element_size() == 2


def is_light(shape: Sequence[int], weight: Tensor) -> bool:
    """True if memory or the launch sets the time of a result of this shape, which then favours this kernel over cuDNN.

    That is a shallow product, or a few microseconds of arithmetic.
    """
    depth = weight.numel() // shape[1]
    return depth <= 512 or math.prod(shape) * depth <= 1 << 30


def convolve(
    result: Tensor,
    parts: Sequence[Tensor],
    scales: Sequence[int],
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    window: Window,
    activation: str,
    skip_first: bool = False,
) -> Tensor:
    """Fills `result`, which is channels-last. Only a 1×1 convolution takes several parts, or scales other than 1."""
    images, filters, out_height, out_width = result.shape
    maps = [(*pitched(x), x.shape[1]) for x in parts]
    skip, skip_pitch = (None, 0) if skip is None else pitched(skip)
    vector = math.gcd(8, *(size for x, *sizes in maps for size in (x.data_ptr() // 2, *sizes)))
    pixels, depth = images * out_height * out_width, weight.numel() // filters
    pointwise = weight.shape[2:] == (1, 1) and window == Window()
    height, width = (result if pointwise else parts[0]).shape[2:]
    taps = Taps(weight.shape[3], window.padding_y, window.padding_x, window.dilation_y, window.dilation_x)
    tile = choose_tile(pixels, filters, depth, vector, processors(result.device))
    filter_blocks = cdiv(filters, tile.filters)
    known = tl.constexpr if vector == 1 else int  # or each value would cost a division
    _dense_conv[(cdiv(pixels, tile.pixels) * filter_blocks,)](
        result,
        tuple(
            Part(x, known(pitch), known(channels), tl.constexpr(scale))
            for (x, pitch, channels), scale in zip(maps, scales, strict=True)
        ),
        weight.permute(0, 2, 3, 1).contiguous(),
        bias,
        skip,
        skip_pitch=skip_pitch,
        pixels=pixels,
        height=height,
        width=width,
        out_height=out_height,
        out_width=out_width,
        stride_y=window.stride_y,
        stride_x=window.stride_x,
        depth=known(depth),
        filters=filters,
        by_filter_blocks=reciprocal(filter_blocks),
        by_out_width=reciprocal(out_width),
        by_out_height=reciprocal(out_height),
        by_tap_vectors=reciprocal(parts[0].shape[1] // vector),
        TAPS=None if pointwise else taps,
        VECTOR=vector,
        OUT_VECTOR=math.gcd(8, filters, skip_pitch),
        ACTIVATION=ACTIVATION_CODES[activation],
        SKIP_FIRST=skip_first,
        PIXELS=tile.pixels,
        FILTERS=tile.filters,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=MAX_REGISTERS,
    )
    return result
