"""What both passes of the selective-kernel unit share: its 1×1 convolutions, and the select convolution.

A program holds all the channels of a tile of pooled pixels. A 1×1 convolution of a narrow tile takes it from the
registers. A wide one is read back from the map that it was stored to, a slice at a time, so that the weights fit.

The select convolution, from 2 channels to 2, runs as a depthwise stencil on 4 lanes: lane 2·output + input.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from steelblocks.ops.lwga.selective_kernel import FAR_DILATION, FAR_SIZE, NEAR_SIZE, SELECT_SIZE

from ..dot import dot
from ..neighbours import dense, load_near
from ..stencil import correlate, stencil_of
from ..tiles import Place, load, load_row, pointers_to
from .pool import pooled_spot

LANES = tl.constexpr(4)
NEAR_TAPS, FAR_TAPS = tl.constexpr(NEAR_SIZE**2), tl.constexpr(FAR_SIZE**2)
SELECT_TAPS = tl.constexpr(SELECT_SIZE**2)
NEAR, FAR, SELECT = stencil_of(NEAR_SIZE), stencil_of(FAR_SIZE, FAR_DILATION), stencil_of(SELECT_SIZE)
_SLICE = tl.constexpr(32)


class Unit(NamedTuple):
    """A kernel's `UNIT`, which is compiled in."""

    channels: int
    half: int
    half_block: int
    precision: tl.constexpr
    select_channels_last: bool


@triton.jit
def whole_place(site, height, width, UNIT: tl.constexpr):
    return pooled_spot(site, height, width, site.channel, UNIT.channels).place


@triton.jit
def half_place(site, height, width, UNIT: tl.constexpr):
    return pooled_spot(site, height, width, tl.arange(0, UNIT.half_block), UNIT.half).place


@triton.jit
def lanes_spot(site, height, width):
    return pooled_spot(site, height, width, tl.arange(0, LANES), LANES)


@triton.jit
def place_in(place, channel, CHANNELS: tl.constexpr):
    """The same pixels, and other channels."""
    return Place(0, place.pixel, channel, place.valid, place.valid[:, None] & (channel < CHANNELS)[None, :])


@triton.jit
def _matrix(weight, input, output, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Some inputs × outputs of a weight that is outputs × inputs, or the other way round if it is to be transposed."""
    input, output = input[:, None], output[None, :]
    offset = input * OUTPUTS + output if TRANSPOSED else output * INPUTS + input
    return tl.load(weight + offset, (input < INPUTS) & (output < OUTPUTS), 0.0)


@triton.jit
def multiply(
    values,
    stored,
    weight,
    target,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    """The tile at the place `target` of a 1×1 convolution of `values`, which the map `stored` must hold already."""
    DTYPE: tl.constexpr = stored.dtype.element_ty
    if INPUTS <= _SLICE:
        matrix = _matrix(weight, tl.arange(0, values.shape[1]), target.channel, INPUTS, OUTPUTS, TRANSPOSED)
        total = dot(values, matrix, None, DTYPE, PRECISION)
    else:
        tl.debug_barrier()  # other threads stored what this one reads
        total = tl.zeros(target.mask.shape, tl.float32)
        for start in tl.range(0, INPUTS, _SLICE, num_stages=1):
            channel = start + tl.arange(0, _SLICE)
            part = load(dense(stored, INPUTS), place_in(target, channel, INPUTS))
            matrix = _matrix(weight, channel, target.channel, INPUTS, OUTPUTS, TRANSPOSED)
            total = dot(part, matrix, total, DTYPE, PRECISION)
    return total


@triton.jit
def project(values, stored, layer, target, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PRECISION: tl.constexpr):
    """`multiply` by a layer's weight, plus its bias."""
    total = multiply(values, stored, layer.weight, target, INPUTS, OUTPUTS, PRECISION, False)
    return total + load_row(layer.bias, target.channel, OUTPUTS)[None, :]


@triton.jit
def select_offset(lane, tap, UNIT: tl.constexpr):
    """Where a lane's tap lies in the select convolution's weight."""
    channels_last = (lane // 2 * SELECT_TAPS + tap) * 2 + lane % 2
    return channels_last if UNIT.select_channels_last else lane * SELECT_TAPS + tap


@triton.jit
def select(source, taps, spot, STENCIL: tl.constexpr, UNIT: tl.constexpr, TRANSPOSED: tl.constexpr):
    """Pixels × outputs × inputs: the four lanes' convolutions. `STENCIL` has bands of one row."""
    own = taps + (NEAR_TAPS + FAR_TAPS) * UNIT.channels
    lanes = correlate(load_near, dense(source, LANES), spot, own, LANES, STENCIL, TRANSPOSED)[0]
    return tl.reshape(lanes, (lanes.shape[0], 2, 2))


@triton.jit
def load_winners(winners, place, CHANNELS: tl.constexpr):
    """No corner wins where there is no pooled pixel."""
    return tl.load(pointers_to(dense(winners, CHANNELS), place), place.mask, 4)
