"""A dense convolution in half precision, as a product of pixels × depth by depth × filters, with its epilogue.

The depth counts taps and then channels, as a channels-last weight does, so narrow maps fill a tile too. A 1×1
convolution may read several parts. Sizes are run-time values, so that layers share compiled kernels; all that is
compiled in is the length of the vectors that they divide into. Offsets are 32-bit.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import pitched
from steelblocks.ops.activation import ACTIVATION_CODES

from .activation import activate
from .division import quotient, reciprocal, whole
from .dot import dot
from .launch import block_size, cdiv, processors

POINTWISE = (1, 1, 0, 0, 1, 1)
_SIZES = ["skip_pitch", "pixels", "height", "width", "out_height", "out_width", "stride_y", "stride_x", "filters"]


@triton.jit
def _read_window(part, corner, top, left, k, depth, per_tap, height, width, WINDOW: tl.constexpr, VECTOR: tl.constexpr):
    """Place `k` of the windows that start at (top, left), which is pixel `corner` of the batch."""
    tap = k // part[2] if VECTOR == 1 else quotient(k // VECTOR, per_tap)
    down, across = tap // WINDOW[0] * WINDOW[3], tap % WINDOW[0] * WINDOW[4]
    pitch = whole(part[1], VECTOR)
    offset = (down * width + across) * pitch - tap * whole(part[2], VECTOR) + k
    y, x = (top + tl.where(k < depth, down, 1 << 30)).to(tl.uint32), (left + across).to(tl.uint32)
    inside = (y < tl.cast(height, tl.uint32)) & (x < tl.cast(width, tl.uint32))
    return tl.load(part[0] + (corner * pitch + offset), inside, 0.0)


@triton.jit
def _source_pixel(scale: tl.constexpr, pixel, width, per_row):
    """The pixel of a smaller map that is repeated at `pixel`."""
    if scale != 1:
        row = quotient(pixel, per_row)
        pixel = row // scale * (width // scale) + (pixel - row * width) // scale
    return pixel


@triton.jit
def _read_parts(parts, pixel, k, depth, width, per_row, VECTOR: tl.constexpr):
    """Channel `k` of the parts' concatenation."""
    source = parts[0][0] + k
    offset = _source_pixel(parts[0][3], pixel, width, per_row) * whole(parts[0][1], VECTOR)
    start = 0
    for index in tl.static_range(1, len(parts)):
        start += whole(parts[index - 1][2], VECTOR)
        later = k // VECTOR >= start // VECTOR
        source = tl.where(later, parts[index][0] + (k - start), source)
        own = _source_pixel(parts[index][3], pixel, width, per_row) * whole(parts[index][1], VECTOR)
        offset = tl.where(later, own, offset)
    source += offset
    if VECTOR > 1:  # a choice between pointers halves the alignment that Triton sees
        source = tl.multiple_of(source, (2, 2 * VECTOR))
    return tl.load(source, k < depth, 0.0)


@triton.jit(do_not_specialize=[*_SIZES, "per_tile", "per_row", "per_image", "per_tap"])
def _dense_conv(
    result,
    parts,
    weight,
    bias,
    skip,
    skip_pitch,
    pixels,
    height,
    width,
    out_height,
    out_width,
    stride_y,
    stride_x,
    depth,
    filters,
    per_tile,
    per_row,
    per_image,
    per_tap,
    WINDOW: tl.constexpr,
    VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PIXELS: tl.constexpr,
    FILTERS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """A part is its tensor, pitch, channels and scale. `WINDOW` is the kernel's width, the padding and the dilation."""
    depth, filters = whole(depth, VECTOR), whole(filters, OUT_VECTOR)
    row_block = quotient(tl.program_id(0), per_tile)
    column_block = tl.program_id(0) - row_block * tl.cdiv(filters, FILTERS)
    rows, columns = row_block * PIXELS + tl.arange(0, PIXELS), column_block * FILTERS + tl.arange(0, FILTERS)
    pixel = tl.minimum(rows, pixels - 1)[:, None]
    if WINDOW is not None:
        line = quotient(pixel, per_row)
        image = quotient(line, per_image)
        top = (line - image * out_height) * stride_y - WINDOW[1]
        left = (pixel - line * out_width) * stride_x - WINDOW[2]
        corner = (image * height + top) * width + left
    weight += tl.minimum(columns, filters - 1)[None, :] * depth
    exists = (rows < pixels)[:, None] & (columns < filters)[None, :]

    if bias is not None:
        shift = tl.load(bias + columns, columns < filters)
    if skip is not None:
        skipped = tl.load(skip + (rows[:, None] * whole(skip_pitch, OUT_VECTOR) + columns[None, :]), exists)
    total = tl.zeros((PIXELS, FILTERS), tl.float32)
    for start in range(0, depth, DEPTH):
        places = start + tl.arange(0, DEPTH)
        k = places[None, :]
        if WINDOW is None:
            values = _read_parts(parts, pixel, k, depth, width, per_row, VECTOR)
        else:
            values = _read_window(parts[0], corner, top, left, k, depth, per_tap, height, width, WINDOW, VECTOR)
        weights = tl.load(weight + places[:, None], (places < depth)[:, None], 0.0)
        total = dot(values, weights, total, result.dtype.element_ty, "ieee")
    if bias is not None:
        total += shift.to(tl.float32)[None, :]
    total = activate(total, ACTIVATION)
    if skip is not None:
        total += skipped.to(tl.float32)
    tl.store(result + (rows[:, None] * filters + columns[None, :]), total, exists)


class Tile(NamedTuple):
    pixels: int
    filters: int
    depth: int
    warps: int
    stages: int


def choose_tile(pixels: int, filters: int, depth: int, vector: int, processors: int) -> Tile:
    if vector < 8:
        return Tile(128, block_size(filters, 16, 32), 32, 4, 1)
    columns = block_size(filters, 16, 128)
    if cdiv(pixels, 128) * cdiv(filters, columns) >= 2 * processors:
        return Tile(128, columns, 32 if depth < 256 else 64, 8 if columns == 128 else 4, 3)
    for rows, widest in ((64, 64), (64, 32)):
        if cdiv(pixels, rows) * cdiv(filters, widest) >= 0.7 * processors:
            return Tile(rows, min(columns, widest), 64, 4, 4)
    return Tile(32, min(columns, 32), 128, 4, 4)


def is_faster(shape: Sequence[int], weight: Tensor) -> bool:
    """True if this kernel should give a result of this shape, and not cuDNN with a second pass.

    That is where memory or the launch sets the time: a shallow product, or a few microseconds of arithmetic.
    """
    depth = weight.numel() // shape[1]
    is_light = depth <= 512 or math.prod(shape) * depth <= 1 << 30
    return is_light and weight.element_size() == 2


def convolve(
    result: Tensor,
    parts: Sequence[Tensor],
    scales: Sequence[int],
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    window: Sequence[int],
    activation: str,
) -> Tensor:
    """Fills `result`, which is channels-last. Only a 1×1 convolution takes several parts, or scales other than 1."""
    n, filters, out_height, out_width = result.shape
    maps = [(*pitched(x), x.shape[1]) for x in parts]
    skip, skip_pitch = (None, 0) if skip is None else pitched(skip)
    vector = math.gcd(8, *(size for x, *sizes in maps for size in (x.data_ptr() // 2, *sizes)))
    pixels, depth = n * out_height * out_width, weight.numel() // filters
    pointwise = weight.shape[2:] == (1, 1) and tuple(window) == POINTWISE
    tile = choose_tile(pixels, filters, depth, vector, processors(result.device))
    known = tl.constexpr if vector == 1 else int  # or each value would cost a division
    _dense_conv[(cdiv(pixels, tile.pixels) * cdiv(filters, tile.filters),)](
        result,
        tuple(
            (x, known(pitch), known(channels), tl.constexpr(scale))
            for (x, pitch, channels), scale in zip(maps, scales, strict=True)
        ),
        weight.permute(0, 2, 3, 1).contiguous(),
        bias,
        skip,
        skip_pitch,
        pixels,
        *(result if pointwise else parts[0]).shape[2:],
        out_height,
        out_width,
        *window[:2],
        known(depth),
        filters,
        *map(reciprocal, (cdiv(filters, tile.filters), out_width, out_height, maps[0][2] // vector)),
        None if pointwise else (weight.shape[3], *window[2:]),
        vector,
        math.gcd(8, filters, skip_pitch),
        ACTIVATION_CODES[activation],
        *tile[:3],
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return result
