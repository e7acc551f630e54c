"""The strip gate: a launch to pool and blur, one for the four strips, `norm_act` on the coarse map, and the product.

Only the first and last steps touch the full-resolution map. Backward finds the maxima again and gathers, so nothing
is added atomically. The strips are merged into one 13×13 window by a few more programs in each pass's first launch.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.ops.strip_gate import REACH, SIDE, empty_coarse

from . import depthwise, norm_act
from .depthwise import column_grads
from .launch import cdiv
from .pixels import empty_pixels, pitched, place_of, read, sized_jit, tiles_over, write, zeros_over
from .rows import Norm
from .statistics import sum_parts

_LOWEST = tl.constexpr(-float("inf"))
_REACH, _SIDE, _MERGED = tl.constexpr(REACH), tl.constexpr(SIDE), tl.constexpr(256)


@triton.jit
def _strip_weight(strip: tl.constexpr, row, column):
    """Which of a channel's weights a strip has at a place in the window, and whether it has one."""
    along = (column if strip % 2 else row) - _REACH
    across = (row if strip % 2 else column) - _REACH + strip // 2 * along
    return 33 * strip + 3 * (along + 5) + across + 1, (tl.abs(along) <= 5) & (tl.abs(across) <= 1)


@triton.jit
def _merge_strips(strips, taps, CHANNELS: tl.constexpr):
    """The first programs of a launch fill `taps`. The others are given their number among themselves."""
    size: tl.constexpr = _SIDE * _SIDE * CHANNELS
    program = tl.program_id(0) - (size + _MERGED - 1) // _MERGED
    if program < 0:
        index = tl.program_id(0) * _MERGED + tl.arange(0, _MERGED)
        tap, total = index // CHANNELS, tl.zeros(index.shape, tl.float32)
        for strip in tl.static_range(4):
            weight, exists = _strip_weight(strip, tap // _SIDE, tap % _SIDE)
            total += tl.load(strips + index % CHANNELS * 132 + weight, exists, 0.0).to(tl.float32)
        tl.store(taps + index, total, index < size)
    return program


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _blur_weight(fine, coarse, size):
    """What a fine index counts for in a coarse one, with reflection, or the edge where the side is too short for it."""
    weight = tl.zeros(fine.shape, tl.float32)
    for k in tl.static_range(4):
        source = tl.maximum(size - 1 - tl.abs(size - 1 - tl.abs(3 * coarse + (k - 1))), 0)
        weight += tl.where(source == fine, 0.125 + 0.125 * k * (3 - k), 0.0)
    return weight[:, None]


@triton.jit
def _weighted(weight, value):
    return tl.where(weight > 0, weight * value, 0.0)


@triton.jit
def _resized(fine, size):
    return (fine.to(tl.int64) * ((size + 2) // 3) // size).to(tl.int32)


@triton.jit
def _first_resized_to(coarse, size):
    count = (size + 2) // 3
    return ((coarse.to(tl.int64) * size + count - 1) // count).to(tl.int32)


@triton.jit
def _row_maxima(input, PITCH: tl.constexpr, image, y, x, channel, height, width, TILE: tl.constexpr):
    """The maximum of pixels x - 1 to x + 1. The compiler merges the reads that neighbouring calls share."""
    left = read(input, PITCH, image, y, x[0] + (x[1] - 1), channel, height, width, TILE, _LOWEST)
    middle = read(input, PITCH, image, y, x[0] + x[1], channel, height, width, TILE, _LOWEST)
    right = read(input, PITCH, image, y, x[0] + (x[1] + 1), channel, height, width, TILE, _LOWEST)
    return _larger(_larger(left, middle), right)


@triton.jit
def _blur_tile(program, input, PITCH: tl.constexpr, blurred, height, width, TILE: tl.constexpr):
    """The blur reads only from a 4×4 patch of pooled pixels, if the last patch is moved back inside the map."""
    rows, columns = (height + 2) // 3, (width + 2) // 3
    image, i, j, channel = place_of(program, rows, columns, TILE)
    top, left = tl.minimum(3 * i - 1, height - 4), tl.minimum(3 * j - 1, width - 4)
    total = zeros_over(i, channel)
    above, middle = (total, total, total, total), (total, total, total, total)
    for row in range(6):  # each completes the windows of the row before it
        below = ()
        line = tl.zeros_like(total)
        for k in tl.static_range(4):
            below += (_row_maxima(input, PITCH, image, top + (row - 1), (left, k), channel, height, width, TILE),)
            line += _weighted(_blur_weight(left + k, j, width), _larger(_larger(above[k], middle[k]), below[k]))
        total += _weighted(tl.where(row > 1, _blur_weight(top + (row - 2), i, height), 0.0), line)
        above = middle
        middle = below
    write(blurred, image, i, j, channel, rows, columns, TILE, total)


@sized_jit
def _pool_and_blur(strips, taps, input, PITCH: tl.constexpr, blurred, height, width, TILE: tl.constexpr):
    program = _merge_strips(strips, taps, TILE[0])
    if program >= 0:
        _blur_tile(program, input, PITCH, blurred, height, width, TILE)


@sized_jit
def _strip_grads(
    blurred, grad, partials, count, height, width, TILE: tl.constexpr, SIDE: tl.constexpr, DILATION: tl.constexpr
):
    part, channel, sums = column_grads(blurred, grad, count, height, width, TILE, SIDE, DILATION)
    for row in tl.static_range(SIDE):
        for strip in tl.static_range(4):
            weight, exists = _strip_weight(strip, tl.cast(row, tl.int32), tl.program_id(1))
            tl.store(partials + (part * TILE[0] + channel) * 132 + weight, sums[row], exists & (channel < TILE[0]))


@triton.jit
def _gate_at(gate, image, y, x, channel, height, width, TILE: tl.constexpr):
    i, j = _resized(y, height), _resized(x, width)
    return read(gate, TILE[0], image, i, j, channel, (height + 2) // 3, (width + 2) // 3, TILE)


@sized_jit
def _apply_gate(input, PITCH: tl.constexpr, gate, result, height, width, TILE: tl.constexpr):
    image, y, x, channel = place_of(tl.program_id(0), height, width, TILE)
    value = read(input, PITCH, image, y, x, channel, height, width, TILE)
    value *= _gate_at(gate, image, y, x, channel, height, width, TILE)
    write(result, image, y, x, channel, height, width, TILE, value)


@triton.jit
def _gate_grad_tile(
    program, input, PITCH: tl.constexpr, grad, GRAD_PITCH: tl.constexpr, grad_gate, height, width, TILE: tl.constexpr
):
    """A coarse pixel gates at most 3×3 fine ones."""
    rows, columns = (height + 2) // 3, (width + 2) // 3
    image, i, j, channel = place_of(program, rows, columns, TILE)
    top, bottom = _first_resized_to(i, height), _first_resized_to(i + 1, height)
    left, right = _first_resized_to(j, width), _first_resized_to(j + 1, width)
    total = zeros_over(i, channel)
    for row in range(3):
        y = tl.where(top + row < bottom, top + row, -1)
        for column in tl.static_range(3):
            x = tl.where(left + column < right, left + column, -1)
            value = read(input, PITCH, image, y, x, channel, height, width, TILE)
            total += value * read(grad, GRAD_PITCH, image, y, x, channel, height, width, TILE)
    write(grad_gate, image, i, j, channel, rows, columns, TILE, total)


@sized_jit
def _gate_grad(
    strips,
    taps,
    input,
    PITCH: tl.constexpr,
    grad,
    GRAD_PITCH: tl.constexpr,
    grad_gate,
    height,
    width,
    TILE: tl.constexpr,
):
    program = _merge_strips(strips, taps, TILE[0])
    if program >= 0:
        _gate_grad_tile(program, input, PITCH, grad, GRAD_PITCH, grad_gate, height, width, TILE)


@triton.jit
def _pooled_grad(grad_blurred, image, y, x, channel, height, width, TILE: tl.constexpr):
    """Only coarse indices ⌊fine/3⌋ and the next read a fine one."""
    total = zeros_over(y, channel)
    for k in tl.static_range(4):
        i, j = y // 3 + k // 2, x // 3 + k % 2
        value = read(grad_blurred, TILE[0], image, i, j, channel, (height + 2) // 3, (width + 2) // 3, TILE)
        total += _blur_weight(y, i, height) * _blur_weight(x, j, width) * value
    return total


@sized_jit
def _route(input, PITCH: tl.constexpr, grad_blurred, routed, height, width, TILE: tl.constexpr):
    """Each 3×3 window's gradient, with the place of its first maximum in the last four bits."""
    image, y, x, channel = place_of(tl.program_id(0), height, width, TILE)
    best = read(input, PITCH, image, y - 1, x - 1, channel, height, width, TILE, _LOWEST)
    winner = tl.zeros(best.shape, tl.int32)
    for k in tl.static_range(1, 9):
        value = read(input, PITCH, image, y + (k // 3 - 1), x + (k % 3 - 1), channel, height, width, TILE, _LOWEST)
        best, winner = tl.maximum(best, value), tl.where(value > best, k, winner)
    bits = _pooled_grad(grad_blurred, image, y, x, channel, height, width, TILE).to(tl.int32, bitcast=True)
    write(routed, image, y, x, channel, height, width, TILE, (bits & -16 | winner).to(tl.float32, bitcast=True))


@sized_jit
def _strip_input_grad(grad, GRAD_PITCH: tl.constexpr, gate, routed, grad_input, height, width, TILE: tl.constexpr):
    image, y, x, channel = place_of(tl.program_id(0), height, width, TILE)
    total = read(grad, GRAD_PITCH, image, y, x, channel, height, width, TILE)
    total *= _gate_at(gate, image, y, x, channel, height, width, TILE)
    for k in tl.static_range(9):
        value = read(routed, TILE[0], image, y - (k // 3 - 1), x - (k % 3 - 1), channel, height, width, TILE)
        bits = value.to(tl.int32, bitcast=True) ^ k
        total += tl.where(bits & 15 == 0, bits.to(tl.float32, bitcast=True), 0.0)
    write(grad_input, image, y, x, channel, height, width, TILE, total)


def _tiles(x: Tensor, elements: int) -> tuple[tuple[int], tuple[int, int, int]]:
    n, channels, height, width = x.shape
    return tiles_over(n, channels, height * width, elements)


def _to_coarse(kernel: Any, x: Tensor, strips: Tensor, *maps: Any) -> tuple[Tensor, Tensor]:
    """The coarse map that a kernel makes, and the taps."""
    coarse, taps = empty_coarse(x), x.new_empty((SIDE, SIDE, x.shape[1]), dtype=torch.float32)
    (programs,), tile = _tiles(coarse, 512)
    kernel[(programs + cdiv(taps.numel(), _MERGED.value),)](
        strips.contiguous(), taps, *pitched(x), *maps, coarse, *x.shape[2:], tile
    )
    return coarse, taps


def _gated(x: Tensor, gate: Tensor) -> Tensor:
    result, (grid, tile) = empty_pixels(x, *x.shape), _tiles(x, 1024)
    _apply_gate[grid](*pitched(x), gate, result, *x.shape[2:], tile)
    return result


def infer(x: Tensor, strips: Tensor, norm: Norm) -> Tensor:
    """The result alone, for given statistics."""
    return _gated(x, depthwise.convolve(*_to_coarse(_pool_and_blur, x, strips), None, 1, gate_norm=norm))


def forward(x: Tensor, strips: Tensor, *norm: Any, eps: float) -> list[Tensor]:
    x = pitched(x)[0]
    blurred, taps = _to_coarse(_pool_and_blur, x, strips)
    filtered = depthwise.convolve(blurred, taps, None, 1)
    gate, statistics = norm_act.forward(filtered, *norm, None, eps=[eps], activation="sigmoid")
    return [_gated(x, gate), statistics, blurred, filtered, gate]


def gradients(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, strips: Tensor, *norm: Any, eps: float
) -> list[Tensor | None]:
    """As `backward`, but the strips' gradient is rows of partial sums."""
    blurred, filtered, gate = (coarse.contiguous(memory_format=torch.channels_last) for coarse in extras[1:])
    (x, pitch), above = pitched(x), pitched(grad)
    grad_gate, taps = _to_coarse(_gate_grad, x, strips, *above)
    grad_filtered, *norm_grads, _ = norm_act.backward(
        grad_gate, extras[:1], [True, *needs[2:], False], filtered, *norm, None, eps=[eps], activation="sigmoid"
    )
    assert grad_filtered is not None
    grad_x = partials = None
    if needs[0]:
        grad_blurred = depthwise.convolve(grad_filtered, taps, None, 1, transposed=True)
        routed, grad_x = empty_pixels(x, *x.shape, dtype=torch.float32), empty_pixels(x, *x.shape)
        grid, tile = _tiles(x, 1024)
        _route[grid](x, pitch, grad_blurred, routed, *x.shape[2:], tile)
        _strip_input_grad[grid](*above, gate, routed, grad_x, *x.shape[2:], tile)
    if needs[1]:
        parts, columns, settings = depthwise.grads_launch(blurred, SIDE, 1)
        partials = gate.new_empty((parts, strips.numel()))
        _strip_grads[columns](blurred, grad_filtered, partials, *settings)
    return [grad_x, partials, *norm_grads]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, strips: Tensor, *norm: Any, eps: float
) -> list[Tensor | None]:
    grad_x, partials, *norm_grads = gradients(grad, extras, needs, x, strips, *norm, eps=eps)
    return [grad_x, None if partials is None else sum_parts(partials, strips.dtype).view(strips.shape), *norm_grads]
