"""The strip gate: a launch to pool and blur, one for the four strips, `norm_act` on the coarse map, and the product.

Only the first and last steps touch the full-resolution map. Backward finds the maxima again and gathers, so nothing
is added atomically.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.strip_gate import empty_coarse

from . import norm_act
from .launch import cdiv, processors
from .pixels import place_of, read, sized_jit, tiles_over, write, zeros_over
from .statistics import sum_parts

_LOWEST = tl.constexpr(-float("inf"))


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


@sized_jit
def _pool_and_blur(input, PITCH: tl.constexpr, blurred, height, width, TILE: tl.constexpr):
    """The blur reads only from a 4×4 patch of pooled pixels, if the last patch is moved back inside the map."""
    rows, columns = (height + 2) // 3, (width + 2) // 3
    image, i, j, channel = place_of(tl.program_id(0), rows, columns, TILE)
    top, left = tl.minimum(3 * i - 1, height - 4), tl.minimum(3 * j - 1, width - 4)
    # `above` must start as another value than `middle`, or Triton takes `above = middle` for no change.
    total, blank = zeros_over(i, channel), zeros_over(i, channel)
    above, middle = (blank, blank, blank, blank), (total, total, total, total)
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


@triton.jit
def _strip_offset(strip, along, across):
    across = across - strip // 2 * along
    return along + strip % 2 * (across - along), across + strip % 2 * (along - across)


@triton.jit
def _reaches_map(step, height, width):
    """False if a row of three weights lies so far along its strip that it only ever meets padding."""
    side = height + step // 11 % 2 * (width - height)
    return (side > step % 11 - 5) & (side > 5 - step % 11)


@sized_jit
def _filter(source, strips, target, height, width, TILE: tl.constexpr, DIRECTION: tl.constexpr):
    """On coarse maps. A direction of -1 gives the transpose."""
    image, y, x, channel = place_of(tl.program_id(0), height, width, TILE)
    total = zeros_over(y, channel)
    for step in range(44):
        if _reaches_map(step, height, width):
            for k in tl.static_range(3):
                dy, dx = _strip_offset(step // 11, step % 11 - 5, k - 1)
                weight = tl.load(strips + channel * 132 + (3 * step + k), channel < TILE[0], 0.0).to(tl.float32)
                row, column = y + DIRECTION * dy, x + DIRECTION * dx
                total += weight[None, :] * read(source, TILE[0], image, row, column, channel, height, width, TILE)
    write(target, image, y, x, channel, height, width, TILE, total)


@sized_jit
def _strip_grads(blurred, grad, partials, count, height, width, TILE: tl.constexpr):
    """Axis 1 counts rows of three weights. The programs of axis 0 take the `count` tiles in turns."""
    blocks: tl.constexpr = (TILE[0] + TILE[2] - 1) // TILE[2]
    step = tl.program_id(1)
    mine = tl.program_id(0) % blocks * TILE[2] + tl.arange(0, TILE[2])
    zeros = zeros_over(tl.arange(0, TILE[1]), mine)
    totals = (zeros, zeros, zeros)
    tile = tl.where(_reaches_map(step, height, width), tl.program_id(0), count)
    while tile < count:
        image, y, x, channel = place_of(tile, height, width, TILE)
        above = read(grad, TILE[0], image, y, x, channel, height, width, TILE)
        added = ()
        for k in tl.static_range(3):
            dy, dx = _strip_offset(step // 11, step % 11 - 5, k - 1)
            added += (totals[k] + above * read(blurred, TILE[0], image, y + dy, x + dx, channel, height, width, TILE),)
        totals = added
        tile += tl.num_programs(0)
    row = partials + (tl.program_id(0) // blocks * TILE[0] + mine) * 132 + 3 * step
    for k in tl.static_range(3):
        tl.store(row + k, tl.sum(totals[k], 0), mine < TILE[0])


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


@sized_jit
def _gate_grad(
    input, PITCH: tl.constexpr, grad, GRAD_PITCH: tl.constexpr, grad_gate, height, width, TILE: tl.constexpr
):
    """A coarse pixel gates at most 3×3 fine ones."""
    rows, columns = (height + 2) // 3, (width + 2) // 3
    image, i, j, channel = place_of(tl.program_id(0), rows, columns, TILE)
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


@triton.jit
def _routed(values, grads):
    """What the middle of five values gets from the three windows that hold it. The first maximum wins."""
    beats_before, holds_after = values[2] > values[1], values[2] >= values[3]
    as_last = tl.where(beats_before & (values[2] > values[0]), grads[0], 0.0)
    as_first = tl.where(holds_after & (values[2] >= values[4]), grads[2], 0.0)
    return as_last + as_first + tl.where(beats_before & holds_after, grads[1], 0.0)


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
def _strip_input_grad(
    input,
    PITCH: tl.constexpr,
    grad,
    GRAD_PITCH: tl.constexpr,
    gate,
    grad_blurred,
    grad_input,
    height,
    width,
    TILE: tl.constexpr,
):
    """A 3×3 maximum is a maximum along rows and then along columns, so its gradient goes back one axis at a time."""
    image, y, x, channel = place_of(tl.program_id(0), height, width, TILE)
    value = read(input, PITCH, image, y, x, channel, height, width, TILE)
    total = read(grad, GRAD_PITCH, image, y, x, channel, height, width, TILE)
    total *= _gate_at(gate, image, y, x, channel, height, width, TILE)
    for window in range(3):
        centre = x + (window - 1)
        maxima, pooled = (), ()
        for dy in tl.static_range(-2, 3):
            maxima += (_row_maxima(input, PITCH, image, y + dy, (centre, 0), channel, height, width, TILE),)
        for dy in tl.static_range(-1, 2):
            pooled += (_pooled_grad(grad_blurred, image, y + dy, centre, channel, height, width, TILE),)
        wins = value == maxima[2]
        for dx in tl.static_range(-1, 1):
            rival = read(input, PITCH, image, y, centre + dx, channel, height, width, TILE, _LOWEST)
            wins &= (value > rival) | (centre + dx >= x)[:, None]
        total += tl.where(wins, _routed(maxima, pooled), 0.0)
    write(grad_input, image, y, x, channel, height, width, TILE, total)


def _tiles(x: Tensor, elements: int, widest: int = 64) -> tuple[tuple[int], tuple[int, int, int]]:
    n, channels, height, width = x.shape
    return tiles_over(n, channels, height * width, elements, widest)


def _filtered(source: Tensor, strips: Tensor, direction: int) -> Tensor:
    target = torch.empty_like(source)
    grid, tile = _tiles(source, 512, 16)
    _filter[grid](source, strips.contiguous(), target, *source.shape[2:], tile, direction)
    return target


def forward(x: Tensor, strips: Tensor, *norm: Any, eps: float, running: Any = (None,)) -> list[Tensor]:
    pixels, size = pitched(x), x.shape[2:]
    blurred, result = empty_coarse(x), empty_pixels(x, *x.shape)
    grid, tile = _tiles(blurred, 512)
    _pool_and_blur[grid](*pixels, blurred, *size, tile)
    filtered = _filtered(blurred, strips, 1)
    gate, statistics = norm_act.forward(filtered, *norm, None, eps=[eps], activation="sigmoid", running=running)
    grid, tile = _tiles(x, 1024)
    _apply_gate[grid](*pixels, gate, result, *size, tile)
    return [result, statistics, blurred, filtered, gate]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, strips: Tensor, *norm: Any, eps: float
) -> list[Tensor | None]:
    statistics = extras[0]
    blurred, filtered, gate = (coarse.contiguous(memory_format=torch.channels_last) for coarse in extras[1:])
    maps, size, grad_gate = (*pitched(x), *pitched(grad)), x.shape[2:], torch.empty_like(gate)
    grid, tile = _tiles(gate, 1024)
    _gate_grad[grid](*maps, grad_gate, *size, tile)
    grad_filtered, *norm_grads, _ = norm_act.backward(
        grad_gate, [statistics], [True, *needs[2:], False], filtered, *norm, None, eps=[eps], activation="sigmoid"
    )
    assert grad_filtered is not None
    grad_x = grad_strips = None
    if needs[1]:
        blocks = cdiv(tile[0], tile[2])
        parts = min(grid[0] // blocks, cdiv(processors(x.device), 4 * blocks))
        partials = gate.new_empty((parts, *strips.shape))
        _strip_grads[(parts * blocks, 44)](blurred, grad_filtered, partials, grid[0], *gate.shape[2:], tile)
        grad_strips = sum_parts(partials, strips.dtype)
    if needs[0]:
        grad_x = empty_pixels(x, *x.shape)
        grid, tile = _tiles(x, 512)
        _strip_input_grad[grid](*maps, gate, _filtered(grad_filtered, strips, -1), grad_x, *size, tile)
    return [grad_x, grad_strips, *norm_grads]
