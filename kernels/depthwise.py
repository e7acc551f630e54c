"""Depthwise convolutions that keep a dense map's size, with both gradients.

A thread takes a few pixels of a column, a dilation apart, so that each value it reads serves several of them. The taps
are fp32, side × side × channels.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activation import sigmoid
from .launch import cdiv, processors
from .pixels import place_of, read, sized_jit, tiles_over, write, zeros_over
from .rows import Norm, normalised, read_vector

_ROWS = tl.constexpr(4)


@triton.jit
def _place(program, height, width, TILE: tl.constexpr, DILATION: tl.constexpr):
    """As `place_of`, with the first of each thread's rows."""
    span: tl.constexpr = DILATION * _ROWS
    image, group, x, channel = place_of(program, (height + span - 1) // span * DILATION, width, TILE)
    return image, group // DILATION * span + group % DILATION, x, channel


@triton.jit
def _under_column(
    source,
    image,
    top,
    x,
    channel,
    column,
    height,
    width,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
    DILATION: tl.constexpr,
):
    """All that one column of the window meets on its way down a thread's rows."""
    values, x = (), x + (column - SIDE // 2) * DILATION
    for row in tl.static_range(SIDE + _ROWS - 1):
        y = top + (row - SIDE // 2) * DILATION
        values += (read(source, TILE[0], image, y, x, channel, height, width, TILE),)
    return values


@sized_jit
def _depthwise(
    source,
    taps,
    bias,
    gate_norm,
    result,
    height,
    width,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
    DILATION: tl.constexpr,
    FLIP: tl.constexpr,
):
    image, top, x, channel = _place(tl.program_id(0), height, width, TILE, DILATION)
    start = zeros_over(top, channel)
    if bias is not None:
        start += read_vector(bias, channel, TILE[0])[None, :]
    totals = ()
    for _row in tl.static_range(_ROWS):
        totals += (start,)
    for column in range(SIDE):
        values = _under_column(source, image, top, x, channel, column, height, width, TILE, SIDE, DILATION)
        for down in tl.static_range(SIDE):
            tap = SIDE * (SIDE - down) - 1 - column if FLIP else SIDE * down + column
            weight, added = read_vector(taps + tap * TILE[0], channel, TILE[0])[None, :], ()
            for row in tl.static_range(_ROWS):
                added += (totals[row] + weight * values[down + row],)
            totals = added
    for row in tl.static_range(_ROWS):
        total = totals[row] if gate_norm is None else sigmoid(normalised(totals[row], gate_norm, channel, TILE[0]))
        write(result, image, top + row * DILATION, x, channel, height, width, TILE, total)


@triton.jit
def column_grads(source, grad, count, height, width, TILE: tl.constexpr, SIDE: tl.constexpr, DILATION: tl.constexpr):
    """This program's part and channels, and its sums for the taps of column `program_id(1)` and then for the bias.

    The programs of axis 0 take the `count` tiles in turns.
    """
    blocks: tl.constexpr = (TILE[0] + TILE[2] - 1) // TILE[2]
    mine = tl.program_id(0) % blocks * TILE[2] + tl.arange(0, TILE[2])
    totals = ()
    for _down in tl.static_range(SIDE + 1):
        totals += (zeros_over(tl.arange(0, TILE[1]), mine),)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        image, top, x, channel = _place(tile, height, width, TILE, DILATION)
        values = _under_column(source, image, top, x, channel, tl.program_id(1), height, width, TILE, SIDE, DILATION)
        for row in tl.static_range(_ROWS):
            above, added = read(grad, TILE[0], image, top + row * DILATION, x, channel, height, width, TILE), ()
            for down in tl.static_range(SIDE):
                added += (totals[down] + above * values[down + row],)
            totals = added + (totals[SIDE] + above,)  # noqa: RUF005 (Triton cannot unpack)
    sums = ()
    for down in tl.static_range(SIDE + 1):
        sums += (tl.sum(totals[down], 0),)
    return tl.program_id(0) // blocks, mine, sums


@sized_jit
def _depthwise_grads(
    source,
    grad,
    tap_parts,
    bias_parts,
    count,
    height,
    width,
    TILE: tl.constexpr,
    SIDE: tl.constexpr,
    DILATION: tl.constexpr,
):
    part, channel, sums = column_grads(source, grad, count, height, width, TILE, SIDE, DILATION)
    index = part * TILE[0] + channel
    for down in tl.static_range(SIDE):
        tl.store(tap_parts + (index * SIDE + down) * SIDE + tl.program_id(1), sums[down], channel < TILE[0])
    if bias_parts is not None:
        tl.store(bias_parts + index, sums[SIDE], (channel < TILE[0]) & (tl.program_id(1) == 0))


def _tiles(x: Tensor, dilation: int) -> tuple[tuple[int], tuple[int, int, int]]:
    n, channels, height, width = x.shape
    return tiles_over(n, channels, cdiv(height, _ROWS.value * dilation) * dilation * width, 256, 32)


def convolve(
    x: Tensor, taps: Tensor, bias: Tensor | None, dilation: int, transposed: bool = False, gate_norm: Norm | None = None
) -> Tensor:
    """The convolution or its transpose; with `gate_norm`, the sigmoid of that norm of it."""
    result, (grid, tile) = torch.empty_like(x), _tiles(x, dilation)
    _depthwise[grid](x, taps, bias, gate_norm, result, *x.shape[2:], tile, len(taps), dilation, transposed)
    return result


def grads_launch(x: Tensor, side: int, dilation: int) -> tuple[int, tuple[int, int], tuple[object, ...]]:
    """For a kernel that calls `column_grads`: the number of parts, the grid, and the arguments from `count` on."""
    (count,), tile = _tiles(x, dilation)
    blocks = cdiv(tile[0], tile[2])
    parts = min(count // blocks, cdiv(6 * processors(x.device), side * blocks))
    return parts, (parts * blocks, side), (count, *x.shape[2:], tile, side, dilation)


def parameter_grads(x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> list[Tensor | None]:
    """Rows of partial sums for the weight, which is channels×1×side×side, and for the bias if there is one."""
    parts, grid, settings = grads_launch(x, weight.shape[2], dilation)
    partials = [None if t is None else x.new_empty((parts, t.numel()), dtype=torch.float32) for t in (weight, bias)]
    _depthwise_grads[grid](x, grad, *partials, *settings)
    return partials
