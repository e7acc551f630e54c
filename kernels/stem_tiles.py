"""What the Sobel stem's kernels share: tiles of the image, and the layers that work pixel by pixel.

The image is cut into 2×2 cells, one for each pixel of the result, and a pixel's place in its cell is its phase. A
cell's patch is the 4×4 pixels around it: 64 values of the packed image (stem_packing.py), in aligned runs of 16.

A tile has a column for each of a run of cells in one row, and a row for each channel of a group of phases: all four for
16 channels, two for 32, and one beyond. Both branches are then one product on tensor cores, of a matrix of filters by
the patches, and the fusion is a second, by a block-diagonal matrix. Operands have the image's dtype, and each BatchNorm
follows its product in fp32. With the channels along the rows, a thread holds the constants of only two.

Pixels are numbered within an image in 32 bits, and so are offsets within a tile. A tile's own offset is 64-bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activation import sigmoid
from .dot import dot

SIDE = tl.constexpr(64)  # the values in a patch, and the rows of hidden channels in a tile


class Arguments(NamedTuple):
    """`norms` is the table of `ops.stem_passes.Stem`. The image has `height` and `width`."""

    packed: Tensor
    matrices: Tensor
    norms: Tensor
    height: int
    width: int


class Sizes(NamedTuple):
    """Compile-time constants. A block is the power of two, 16 or more, in which a kernel holds that many."""

    edges: int
    taps: int
    hidden: int
    channels: int
    norms: int
    hidden_block: int  # has a row to spare
    block: int
    rows: int  # of fused channels in a tile
    phases: int  # in a group
    mix_start: int  # among the matrices
    reduce_start: int
    precision: str
    staged: bool  # the matrices all fit in shared memory


@triton.jit
def product(a, b, total, stem, S: tl.constexpr):
    return dot(a, b, total, stem.packed.dtype.element_ty, S.precision)


@triton.jit
def weigh(matrix, values, y, stem, S: tl.constexpr):
    """A product by weights that every tile uses. Seeming to depend on its row keeps them out of shared memory."""
    if not S.staged:
        matrix = tl.where(y >= 0, matrix, 0.0)
    return product(matrix, values, None, stem, S)


@triton.jit
def element_of(weight, output, channel, down, across):
    """`weight` is a filter and its strides."""
    return weight[0] + (output * weight[1] + channel * weight[2] + down * weight[3] + across * weight[4])


@triton.jit
def extent(stem):
    """The rows and columns of cells."""
    return (stem.height + 1) // 2, (stem.width + 1) // 2


@triton.jit
def share(stem, part, bands, CELLS: tl.constexpr):
    """A part is a band of one image's tiles: its image, the row and column of its first cell, and its tiles."""
    rows, columns = extent(stem)
    across = (columns + CELLS - 1) // CELLS
    band, each, spare = part % bands, rows * across // bands, rows * across % bands
    first = band * each + tl.minimum(band, spare)
    # No band is empty. Where the assembler cannot see that, it runs a loop's products one at a time.
    tiles = tl.maximum(each + (band < spare).to(tl.int32), 1)
    return (part // bands).to(tl.int64), first // across, first % across * CELLS, tiles


@triton.jit
def advance(stem, y, x, CELLS: tl.constexpr):
    wraps = x + CELLS >= extent(stem)[1]
    return y + wraps.to(tl.int32), tl.where(wraps, 0, x + CELLS)


@triton.jit
def split_rows(group, row, BLOCK: tl.constexpr, S: tl.constexpr):
    """The phase and the channel of each of a tile's rows."""
    return group * S.phases + row // BLOCK, row % BLOCK


@triton.jit
def pixels_left(stem, phase, y, x):
    """How many cells of a row, from `x` on, have a pixel of this phase."""
    return tl.where(2 * y + phase // 2 < stem.height, (stem.width + 1 - phase % 2) // 2 - x, 0)


@triton.jit
def exists(stem, phase, y, x, CELLS: tl.constexpr):
    return tl.arange(0, CELLS)[None, :] < pixels_left(stem, phase, y, x)[:, None]


@triton.jit
def load_patches(stem, image, y, x, CELLS: tl.constexpr):
    """cells × 64, with zeros past the end of the row."""
    rows, columns = extent(stem)
    cell, value = tl.arange(0, CELLS)[:, None], tl.arange(0, SIDE)[None, :]
    pitch = (columns + 1) * 8
    corner = stem.packed + (image * (rows + 1) + y) * 2 * pitch + x * 8
    return tl.load(corner + (value // 16 * pitch + (value % 16 + cell * 8)), cell < columns - x, 0.0)


@triton.jit
def _load_matrix(matrix, row, column, PITCH: tl.constexpr):
    return tl.load(matrix + row[:, None] * PITCH + column[None, :])


@triton.jit
def load_filters(stem, group):
    """Rows of hidden channels × a patch's values."""
    return _load_matrix(stem.matrices + group * SIDE * SIDE, tl.arange(0, SIDE), tl.arange(0, SIDE), SIDE)


@triton.jit
def load_mix(stem, row, S: tl.constexpr):
    """These rows of fused channels × rows of hidden channels."""
    return _load_matrix(stem.matrices + S.mix_start, row, tl.arange(0, SIDE), SIDE)


@triton.jit
def load_reduce(stem, row, column, S: tl.constexpr):
    """Part of the stride-2 filter, as (phase, input channel) × (slot, output channel)."""
    return _load_matrix(stem.matrices + S.reduce_start, row, column, 4 * S.block)


@triton.jit
def reading_tap(phase, slot):
    """The tap by which a cell's result reads a phase, and whether it does. Slots: here, right, below, diagonal."""
    down, across = 1 + phase // 2 - slot // 2 * 2, 1 + phase % 2 - slot % 2 * 2
    return down, across, (down >= 0) & (across >= 0)


@triton.jit
def patch_tap(phase, value, S: tl.constexpr):
    """The input channel and the tap by which a phase reads a patch's value, and whether it does."""
    channel, down, across = value % 4, value // 16 - phase // 2, value // 4 % 4 - phase % 2
    return channel, down, across, (channel < S.edges // 2) & (down >= 0) & (down < 3) & (across >= 0) & (across < 3)


@triton.jit
def load_norm(stem, first: tl.constexpr, channel, count: tl.constexpr, S: tl.constexpr):
    """Weight, bias, mean and 1/σ for `count` channels from column `first` of the table; zeros after them."""
    at, inside = stem.norms + first + channel, channel < count
    inverse = tl.rsqrt(tl.load(at + 3 * S.norms, inside, 1.0) + tl.load(at + 4 * S.norms, inside, 0.0))
    weight, bias = tl.load(at, inside, 0.0), tl.load(at + S.norms, inside, 0.0)
    return weight, bias, tl.load(at + 2 * S.norms, inside, 0.0), tl.where(inside, inverse, 0.0)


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
def activated(values, affine):
    return silu(values * affine[0] + affine[1])[0]


@triton.jit
def sum_phases(sums, S: tl.constexpr):
    """From a sum for each row to one for each channel."""
    return tl.sum(tl.reshape(sums, (S.phases, sums.shape[0] // S.phases)), 0)
