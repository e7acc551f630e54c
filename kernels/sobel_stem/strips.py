"""What the Sobel stem's kernels share: the walk down a strip of the image, and the layers that work pixel by pixel.

A program walks down a band of one strip, a row at a time. Each pixel's window in a row is its three columns in every
channel. A row's windows are loaded once, a step before they are needed, and serve three steps from registers.

Both branches are one convolution on tensor cores, whose "hidden" channels are the Sobel maps and then the texture's.
The fusion is one more product. Operands have the image's dtype, and each BatchNorm follows its product in fp32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..activation import sigmoid
from ..batch_norm import Terms
from ..dot import dot
from ..launch import INTERPRETING
from ..tiles import load_row

WINDOW = tl.constexpr(16)  # 4 channels of 4 columns. The last channel holds ones, and unused places zeros.
_HAS_TANH = tl.constexpr(not INTERPRETING)


class Stem(NamedTuple):
    """The image, the result's size, and what weights.py has packed."""

    image: Tensor
    image_stride: int
    channel_stride: int
    row_stride: int
    column_stride: tl.constexpr
    height: int
    width: int
    result_height: int
    result_width: int
    filters: Tensor
    mix: Tensor
    reduce: Tensor
    terms: Tensor


class Sizes(NamedTuple):
    """Compile-time constants. A block is the power of two, 16 or more, in which a kernel holds that many."""

    in_channels: int
    edges: int
    hidden: int
    channels: int
    norms: int  # the channels of all the BatchNorms
    hidden_block: int  # has a column to spare
    channel_block: int
    slice_block: int  # for work that takes the channels a slice at a time
    pixels: int  # across a strip
    warps: int
    stages: int  # of the pipeline that fetches the result's gradient
    precision: str


class Band(NamedTuple):
    image: Any
    left: Any  # the first column
    start: Any  # the first row
    stop: Any


class Strip(NamedTuple):
    x: Any
    valid: Any  # which of `x` exist
    pointers: Any  # to the windows of row 0, flat
    present: Any  # which of those exist
    filling: Any  # what stands in for the others


class Filters(NamedTuple):
    """The three rows of a 3×3 filter, or of its gradient."""

    top: Any
    middle: Any
    bottom: Any


class Layers(NamedTuple):
    filters: Filters  # each row is WINDOW × hidden channels
    hidden_norm: Terms
    mix: Any  # hidden channels × fused channels
    fusion_norm: Terms


class Activated(NamedTuple):
    value: Any
    derivative: Any


@triton.jit
def product(a, b, total, stem, S: tl.constexpr):
    return dot(a, b, total, stem.image.dtype.element_ty, S.precision)


@triton.jit
def band_of(part, bands, width, height, S: tl.constexpr):
    """Parts count the strips fastest, then the bands of each, then the images."""
    strips = tl.cdiv(width, S.pixels)
    rows = tl.cdiv(height, bands)
    start, image = part // strips % bands * rows, (part // strips // bands).to(tl.int64)
    return Band(image, part % strips * S.pixels, start, tl.minimum(start + rows, height))


@triton.jit
def _flat(tile, S: tl.constexpr):
    """The inverse of `windows`."""
    bits = tl.reshape(tl.broadcast_to(tile, (S.pixels, WINDOW)), (S.pixels // 16, 2, 8, 2, 4, 2))
    return tl.ravel(tl.permute(bits, (3, 1, 5, 0, 2, 4)))


@triton.jit
def strip_at(stem, image, left, S: tl.constexpr, STEP: tl.constexpr = 1):
    """Every `STEP`-th column from `left`.

    The windows are loaded flat, in the order that hands each thread the values that tensor cores take from it.
    """
    within = tl.arange(0, S.pixels) * STEP
    channel, column = window_taps()
    channel, column, own = _flat(channel[None, :], S), _flat(column[None, :], S), _flat(within[:, None], S)
    x_tap = left + own + column - 1
    present = (channel < S.in_channels) & (column < 3) & (left + own < stem.width) & (x_tap >= 0) & (x_tap < stem.width)
    first = stem.image + image * stem.image_stride + (left.to(tl.int64) - 1) * stem.column_stride
    pointers = first + (own + column).to(tl.int64) * stem.column_stride + channel.to(tl.int64) * stem.channel_stride
    x = left + within
    return Strip(x, x < stem.width, pointers, present, (channel == 3).to(stem.image.dtype.element_ty))


@triton.jit
def fetch_row(stem, strip, y):
    """A row's windows, flat, with zeros outside the image."""
    exists = tl.cast(y, tl.uint32) < tl.cast(stem.height, tl.uint32)
    return tl.load(strip.pointers + tl.cast(y, tl.int64) * stem.row_stride, strip.present & exists, strip.filling)


@triton.jit
def windows(fetched, S: tl.constexpr):
    """pixels × WINDOW."""
    return tl.reshape(
        tl.permute(tl.reshape(fetched, (2, 2, 2, S.pixels // 16, 8, 4)), (3, 1, 4, 0, 5, 2)), (S.pixels, WINDOW)
    )


@triton.jit
def window_taps(ROWS: tl.constexpr = 1):
    """The channel and the column of each place in a window, or in several that follow each other."""
    place = tl.arange(0, ROWS * WINDOW) % WINDOW
    return place // 8 * 2 + place % 2, place // 2 % 4


@triton.jit
def convolve(above, here, below, filters, stem, S: tl.constexpr):
    total = product(above, filters.top, None, stem, S)
    total = product(here, filters.middle, total, stem, S)
    return product(below, filters.bottom, total, stem, S)


@triton.jit
def load_terms(stem, FIRST: tl.constexpr, channel, COUNT: tl.constexpr, S: tl.constexpr):
    """Those of `COUNT` channels from column `FIRST` of the table."""
    at = stem.terms + FIRST
    mean, inverse_std = load_row(at, channel, COUNT), load_row(at + S.norms, channel, COUNT)
    return Terms(
        mean, inverse_std, load_row(at + 2 * S.norms, channel, COUNT), load_row(at + 3 * S.norms, channel, COUNT)
    )


@triton.jit
def load_layers(stem, channel, S: tl.constexpr):
    """As far as the fused channels in `channel`."""
    k, size = tl.arange(0, S.hidden_block), WINDOW * S.hidden_block
    at = stem.filters + tl.arange(0, WINDOW)[:, None] * S.hidden_block + k[None, :]
    return Layers(
        Filters(tl.load(at), tl.load(at + size), tl.load(at + 2 * size)),
        load_terms(stem, 0, k, S.hidden, S),
        tl.load(stem.mix + k[:, None] * S.channel_block + channel[None, :]),
        load_terms(stem, S.hidden, channel, S.channels, S),
    )


@triton.jit
def norm_silu(values, terms, stem):
    """SiLU(BatchNorm(values)), and SiLU's derivative there.

    SiLU takes most of these kernels' time. For a 16-bit image it goes through the hardware's tanh, which is as exact
    as fp16 and takes one slow instruction where `sigmoid` takes two.
    """
    scale, shift = terms.scale[None, :], (terms.bias - terms.mean * terms.scale)[None, :]
    if _HAS_TANH and stem.image.dtype.element_ty != tl.float32:
        half = values * (0.5 * scale) + 0.5 * shift
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, is_pure=True, pack=1)
        result, gate = half * tanh + half, 0.5 * tanh + 0.5
    else:
        x = values * scale + shift
        gate = sigmoid(x)
        result = x * gate
    return Activated(result, gate + result * (1.0 - gate))


@triton.jit
def fuse(above, here, below, layers, stem, S: tl.constexpr):
    """The input of the fusion's BatchNorm, from three rows of windows."""
    hidden = norm_silu(convolve(above, here, below, layers.filters, stem, S), layers.hidden_norm, stem)
    return product(hidden.value, layers.mix, None, stem, S)
