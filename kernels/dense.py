"""Dense convolutions that keep a map's size, with both gradients, as products of pixels × depth by depth × filters.

The depth counts taps and then channels, so that narrow maps fill a tile too. Weights are read through their strides
and rounded to the map's dtype. `SHAPE` is the filters, the channels and the kernel's side, and `STRIDES` is the
weight's between filters, channels and taps.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from steelblocks.ops.pool import pooled_size

from .dot import conv_precision, dot
from .launch import block_size, cdiv, processors
from .pixels import empty_pixels, pitched, sized_jit, zeros_over
from .rows import Norm, gelu, normalised, read_rows, read_vector, write_rows


@triton.jit
def _patches(
    source,
    PITCH: tl.constexpr,
    pixel,
    place,
    count,
    height,
    width,
    SHAPE: tl.constexpr,
    SIGN: tl.constexpr,
    POOL: tl.constexpr,
):
    """Some places of the pixels' windows, which a sign of -1 mirrors. `height` and `width` are the source's."""
    inside = (pixel < count)[:, None] & (place < SHAPE[1] * SHAPE[2] * SHAPE[2])[None, :]
    if POOL:
        rows, columns = tl.maximum(height // 2, 1), tl.maximum(width // 2, 1)
        line = pixel // columns
        pixel = (line // rows * height + line % rows * 2) * width + pixel % columns * 2
    offset = pixel.to(tl.int64)[:, None] * PITCH + place[None, :]
    if SHAPE[2] > 1:
        tap = place // SHAPE[1]
        down, across = SIGN * (tap // SHAPE[2] - SHAPE[2] // 2), SIGN * (tap % SHAPE[2] - SHAPE[2] // 2)
        y, x = (pixel // width % height)[:, None] + down[None, :], (pixel % width)[:, None] + across[None, :]
        offset += ((down * width + across) * PITCH - tap * SHAPE[1])[None, :]
        inside &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
    values = tl.load(source + offset, inside, 0.0)
    if POOL:
        for k in tl.static_range(1, 4):
            corner = tl.minimum(height - 1, k // 2) * width + tl.minimum(width - 1, k % 2)
            other = tl.load(source + (offset + corner * PITCH), inside, 0.0)
            values = tl.maximum(values, other, propagate_nan=tl.PropagateNan.ALL)
    return values


@triton.jit
def _weight_places(place, filter, SHAPE: tl.constexpr, STRIDES: tl.constexpr):
    offset = place * STRIDES[1]
    if SHAPE[2] > 1:
        offset += place // SHAPE[1] * (STRIDES[2] - SHAPE[1] * STRIDES[1])
    inside = (place < SHAPE[1] * SHAPE[2] * SHAPE[2])[:, None] & (filter < SHAPE[0])[None, :]
    return offset[:, None] + filter[None, :] * STRIDES[0], inside


@sized_jit
def _dense(
    source,
    PITCH: tl.constexpr,
    weight,
    bias,
    skip,
    SKIP_PITCH: tl.constexpr,
    sums,
    norm,
    factor,
    result,
    count,
    height,
    width,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    SIGN: tl.constexpr,
    POOL: tl.constexpr,
    GELU: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """`BLOCKS` is the pixels, the filters and the depth of a step."""
    DTYPE: tl.constexpr = source.dtype.element_ty
    columns: tl.constexpr = (SHAPE[0] + BLOCKS[1] - 1) // BLOCKS[1]
    pixel = tl.program_id(0) // columns * BLOCKS[0] + tl.arange(0, BLOCKS[0])
    filter = tl.program_id(0) % columns * BLOCKS[1] + tl.arange(0, BLOCKS[1])
    total = zeros_over(pixel, filter)
    for step in range((SHAPE[1] * SHAPE[2] * SHAPE[2] + BLOCKS[2] - 1) // BLOCKS[2]):
        place = step * BLOCKS[2] + tl.arange(0, BLOCKS[2])
        offset, inside = _weight_places(place, filter, SHAPE, STRIDES)
        values = _patches(source, PITCH, pixel, place, count, height, width, SHAPE, SIGN, POOL)
        total = dot(values, tl.load(weight + offset, inside, 0.0), total, DTYPE, PRECISION)
    if bias is not None:
        total += read_vector(bias, filter, SHAPE[0])[None, :]
    if skip is not None:
        total += read_rows((skip,), SHAPE[0], SKIP_PITCH, pixel, filter, count).to(tl.float32)
    if sums is not None:
        write_rows(sums, SHAPE[0], pixel, filter, count, total)
    total = normalised(total, norm, filter, SHAPE[0])
    if GELU:
        total = gelu(total, DTYPE)
    if factor is not None:
        total *= read_rows((factor,), SHAPE[0], SHAPE[0], pixel, filter, count).to(tl.float32)
    write_rows(result, SHAPE[0], pixel, filter, count, total)


@sized_jit
def _dense_weight_grads(
    source,
    PITCH: tl.constexpr,
    grad,
    GRAD_PITCH: tl.constexpr,
    weight_parts,
    bias_parts,
    count,
    height,
    width,
    SHAPE: tl.constexpr,
    STRIDES: tl.constexpr,
    POOL: tl.constexpr,
    BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Axis 0 counts blocks of the depth and axis 1 of the filters. The programs of axis 2 take the tiles in turns."""
    place = tl.program_id(0) * BLOCKS[2] + tl.arange(0, BLOCKS[2])
    filter = tl.program_id(1) * BLOCKS[1] + tl.arange(0, BLOCKS[1])
    total, plain = zeros_over(place, filter), zeros_over(tl.arange(0, BLOCKS[0]), filter)
    for tile in range(tl.program_id(2), (count + BLOCKS[0] - 1) // BLOCKS[0], tl.num_programs(2)):
        pixel = tile * BLOCKS[0] + tl.arange(0, BLOCKS[0])
        values = _patches(source, PITCH, pixel, place, count, height, width, SHAPE, 1, POOL)
        above = read_rows((grad,), SHAPE[0], GRAD_PITCH, pixel, filter, count)
        total = dot(tl.trans(values), above, total, source.dtype.element_ty, PRECISION)
        if bias_parts is not None:
            plain += above.to(tl.float32)
    offset, inside = _weight_places(place, filter, SHAPE, STRIDES)
    tl.store(weight_parts + tl.program_id(2) * (SHAPE[0] * SHAPE[1] * SHAPE[2] * SHAPE[2]) + offset, total, inside)
    if bias_parts is not None:
        mine = (filter < SHAPE[0]) & (tl.program_id(0) == 0)
        tl.store(bias_parts + tl.program_id(2) * SHAPE[0] + filter, tl.sum(plain, 0), mine)


def _geometry(weight: Tensor) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    filters, channels, side, _ = weight.shape
    return (filters, channels, side), (weight.stride(0), weight.stride(1), weight.stride(3) if side > 1 else 0)


def _blocks(x: Tensor, count: int, shape: tuple[int, int, int]) -> tuple[int, int, int]:
    filters, channels, side = shape
    depth = channels * side * side
    columns = block_size(filters, 16, 64)
    deepest = 32 if x.element_size() == 4 else 64
    if cdiv(count, 64) * cdiv(filters, columns) < processors(x.device):
        return 32, min(columns, 32), block_size(depth, 16, 2 * deepest)
    return 128 if count >= 256 * processors(x.device) else 64, columns, block_size(depth, 16, deepest)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    pool: bool = False,
    skip: Tensor | None = None,
    sums: Tensor | None = None,
    norm: Norm | None = None,
    gelu: bool = False,
    factor: Tensor | None = None,
) -> Tensor:
    """factor ⊙ GELU(norm(s)), where s is the convolution plus the bias and the skip, and is also written to `sums`.

    If `transposed`, x is the gradient of the convolution's result, and s that of its input. With `pool`, a 1×1
    convolution reads the maxima of x's 2×2 windows. `factor` is dense.
    """
    height, width = map(pooled_size, x.shape[2:]) if pool else x.shape[2:]
    shape, strides = _geometry(weight.transpose(0, 1) if transposed else weight)
    result, count = empty_pixels(x, len(x), shape[0], height, width), len(x) * height * width
    blocks = _blocks(x, count, shape)
    _dense[(cdiv(count, blocks[0]) * cdiv(shape[0], blocks[1]),)](
        *pitched(x),
        weight,
        bias,
        *((None, 0) if skip is None else pitched(skip)),
        sums,
        norm,
        factor,
        result,
        count,
        *x.shape[2:],
        shape,
        strides,
        -1 if transposed and shape[2] > 1 else 1,
        pool,
        gelu,
        blocks,
        conv_precision(),
    )
    return result


def parameter_grads(
    x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor | None, pool: bool = False
) -> list[Tensor | None]:
    """Rows of partial sums for the weight, in the order of its memory, and for the bias if there is one."""
    shape, strides = _geometry(weight)
    count, depth = grad.numel() // shape[0], weight.numel() // shape[0]
    blocks = 32 if x.element_size() == 4 else 64, block_size(shape[0], 16, 64), block_size(depth, 16, 64)
    columns = cdiv(depth, blocks[2]), cdiv(shape[0], blocks[1])
    parts = min(cdiv(count, 2 * blocks[0]), max(2, min(256, 4 * processors(x.device) // (columns[0] * columns[1]))))
    partials = [None if t is None else x.new_empty((parts, t.numel()), dtype=float32) for t in (weight, bias)]
    _dense_weight_grads[(*columns, parts)](
        *pitched(x), *pitched(grad), *partials, count, *x.shape[2:], shape, strides, pool, blocks, conv_precision()
    )
    return partials
