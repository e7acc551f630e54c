"""What the Sobel stem's kernels share: a tile of pixels, its 3×3 patches, and the layers that work pixel by pixel.

Both branches are one product on tensor cores, of the patches by a matrix that holds Sobel's kernels beside the
texture's. The fusion is a second. Operands have the image's dtype, and each BatchNorm follows its product in fp32.
Pixels are numbered within an image in 32 bits; offsets are 64-bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activation import sigmoid
from .dot import dot


class Arguments(NamedTuple):
    """The tensors are those of `ops.stem_passes.Stem`. The result has `rows` and `columns`."""

    image: Tensor
    image_step: int
    channel_step: int
    row_step: int
    column_step: int
    height: int
    width: int
    rows: int
    columns: int
    texture: Tensor
    mix: Tensor
    norms: Tensor


class Sizes(NamedTuple):
    """Compile-time constants. A block is the power of two, 16 or more, in which a kernel holds that many."""

    edges: int
    taps: int
    hidden: int
    channels: int
    norms: int
    tap_block: int
    hidden_block: int  # has a column to spare
    channel_block: int
    slice_block: int  # for work that takes the channels a slice at a time
    pixels: int
    precision: str


@triton.jit
def product(a, b, total, stem, S: tl.constexpr):
    return dot(a, b, total, stem.image.dtype.element_ty, S.precision)


@triton.jit
def load_matrix(matrix, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Part of a row-major matrix, with zeros past its edges. `row` and `column` broadcast to the shape wanted."""
    return tl.load(matrix + row * COLUMNS + column, (row < ROWS) & (column < COLUMNS), 0.0)


@triton.jit
def load_norm(stem, first: tl.constexpr, channel, count: tl.constexpr, S: tl.constexpr):
    """Rows of weight, bias, mean and 1/σ for `count` channels from column `first` of the table; zeros after them."""
    at, exists = stem.norms + first + channel[None, :], (channel < count)[None, :]
    inverse = tl.rsqrt(tl.load(at + 3 * S.norms, exists, 1.0) + tl.load(at + 4 * S.norms, exists, 0.0))
    weight, bias = tl.load(at, exists, 0.0), tl.load(at + S.norms, exists, 0.0)
    return weight, bias, tl.load(at + 2 * S.norms, exists, 0.0), tl.where(exists, inverse, 0.0)


@triton.jit
def folded(norm):
    """A BatchNorm as a scale and a shift."""
    scale = norm[0] * norm[3]
    return scale, norm[1] - norm[2] * scale


@triton.jit
def silu(x):
    """The value and the slope."""
    gate = sigmoid(x)
    value = x * gate
    return value, gate + value * (1.0 - gate)


@triton.jit
def normalise_silu(values, affine):
    value, _ = silu(values * affine[0] + affine[1])
    return value


@triton.jit
def load_filters(stem, S: tl.constexpr):
    """taps × hidden channels."""
    tap, k = tl.arange(0, S.tap_block)[:, None], tl.arange(0, S.hidden_block)[None, :]
    dy, dx = tap % 9 // 3 - 1, tap % 3 - 1
    sobel = tl.where(k % 2 == 0, dx * (2 - dy * dy), dy * (2 - dx * dx))
    is_texture = (k >= S.edges) & (k < S.hidden) & (tap < S.taps)
    texture = tl.load(stem.texture + (k - S.edges) * S.taps + tap, is_texture, 0.0)
    return tl.where((k < S.edges) & (tap // 9 == k // 2), sobel.to(tl.float32), texture)


@triton.jit
def load_mix(stem, channel, S: tl.constexpr):
    """hidden channels × fused channels."""
    return load_matrix(stem.mix, channel[None, :], tl.arange(0, S.hidden_block)[:, None], S.channels, S.hidden)


@triton.jit
def load_patches(stem, image, y, x, valid, S: tl.constexpr):
    """pixels × taps, with zeros outside the image and for pixels that are not valid.

    It is loaded flat, tap after tap, so that a thread has one pixel and neighbouring threads read neighbouring ones.
    Given two axes, Triton 3.6 and 3.8 spread the threads along different ones.
    """
    tap = tl.arange(0, S.tap_block)
    dy, dx = (tap % 9 // 3 - 1).to(tl.int64), (tap % 3 - 1).to(tl.int64)
    reach = (tap // 9).to(tl.int64) * stem.channel_step + dy * stem.row_step + dx * stem.column_step
    centre = stem.image + image * stem.image_step + y.to(tl.int64) * stem.row_step + x.to(tl.int64) * stem.column_step
    # A bit for each of the nine neighbours that exists.
    across = tl.where(x > 0, 3, 2) | tl.where(x + 1 < stem.width, 4, 0)
    present = tl.where(valid, across * (tl.where(y > 0, 9, 8) | tl.where(y + 1 < stem.height, 64, 0)), 0)
    bit = tl.where(tap < S.taps, tl.full(tap.shape, 1, tl.int32) << (tap % 9), 0)
    flat = tl.load(tl.ravel(centre[None, :] + reach[:, None]), tl.ravel((present[None, :] & bit[:, None]) != 0), 0.0)
    return tl.trans(tl.reshape(flat, (S.tap_block, S.pixels)))
