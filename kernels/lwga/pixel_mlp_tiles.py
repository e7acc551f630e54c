"""What the per-pixel network's kernels share: its sizes, and a tile of its hidden map.

A hidden tile is units × pixels. That way round a thread holds few units, and so few of the norm's terms, and the tile
goes from registers into the products that sum over pixels. Where one step covers all the channels, a program loads
its weights once, and they stay in shared memory while it sweeps its share of the pixels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..activation import SIGMOID, derivative
from ..dot import dot, rounded
from ..tiles import load, locate, pointers_to, zeros_over


class Network(NamedTuple):
    """A kernel's `NET`, which is compiled in. Its `TILE` is that of the result, or of a weight's gradient."""

    hidden: int
    units: int  # hidden channels in a block
    step: int  # channels in a step of a product
    resident: bool  # the step covers every channel, and a program keeps its weights
    repeats: bool  # past its end, x repeats its last pixel, and is not zero
    activation: int  # a `KIND` of activation.py
    precision: tl.constexpr  # or Triton 3.6 could not pass it on


@triton.jit
def product(a, b, total, parts, NET: tl.constexpr):
    return dot(a, b, total, parts[0].pointer.dtype.element_ty, NET.precision)


@triton.jit
def read_input(parts, place, pixels, TILE: tl.constexpr, NET: tl.constexpr):
    """A tile of x, in its own dtype, from parts that have one pitch."""
    PART: tl.constexpr = TILE.map_channels // len(parts)
    columns = parts[0].pointer + place.channel
    for index in tl.static_range(1, len(parts)):
        columns = tl.where(place.channel < index * PART, columns, parts[index].pointer + (place.channel - index * PART))
    if NET.repeats:
        pixel, mask = tl.minimum(place.pixel, pixels - 1), (place.channel < TILE.map_channels)[None, :]
    else:
        pixel, mask = place.pixel, place.mask
    return tl.load(columns[None, :] + pixel[:, None] * parts[0].pixel_stride, mask, 0.0)


@triton.jit
def read_grad(parts, grad_output, logits, place):
    """A tile of the gradient of z. `logits` is z itself for the gate, and otherwise None."""
    if logits is None:
        grad = tl.load(pointers_to(grad_output, place), place.mask, 0.0)
    else:
        grad = load(grad_output, place) * load(parts[0], place) * derivative(load(logits, place), SIGMOID)
    return grad.to(parts[0].pointer.dtype.element_ty)


@triton.jit
def load_weights(weight, IS_REDUCE: tl.constexpr, unit, channel, parts, TILE: tl.constexpr, NET: tl.constexpr):
    """units × channels, of either weight."""
    unit, channel = unit[:, None], channel[None, :]
    offset = unit + channel * NET.hidden if IS_REDUCE else unit * TILE.map_channels + channel
    weights = tl.load(weight + offset, (unit < NET.hidden) & (channel < TILE.map_channels), 0.0)
    return rounded(weights, parts[0].pointer.dtype.element_ty, NET.precision)


@triton.jit
def _add_step(total, weights, parts, grad_output, logits, place, pixels, TILE: tl.constexpr, NET: tl.constexpr):
    values = (
        read_input(parts, place, pixels, TILE, NET)
        if grad_output is None
        else read_grad(parts, grad_output, logits, place)
    )
    return product(weights, tl.trans(values), total, parts, NET)


@triton.jit
def project(weight, resident, parts, grad_output, logits, unit, tile, pixels, TILE: tl.constexpr, NET: tl.constexpr):
    """A hidden tile: `expand` times x, or with `grad_output`, the transpose of `reduce` times the gradient of z.

    `resident` is the first step's weights, which is all of them if `NET.resident`.
    """
    total = zeros_over(unit, tl.arange(0, TILE.pixels))
    if NET.resident:
        place = locate(tile, tl.arange(0, NET.step), pixels, TILE)
        total = _add_step(total, resident, parts, grad_output, logits, place, pixels, TILE, NET)
    else:
        for first in range(0, TILE.map_channels, NET.step):
            channel = first + tl.arange(0, NET.step)
            weights = load_weights(weight, grad_output is not None, unit, channel, parts, TILE, NET)
            place = locate(tile, channel, pixels, TILE)
            total = _add_step(total, weights, parts, grad_output, logits, place, pixels, TILE, NET)
    return total
