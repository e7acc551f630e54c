"""The Sobel stem's first launch, which lays the image and the weights out as the tensor cores read them.

The packed image is N×(2·rows + 2)×(2·columns + 2)×4, for that many cells: zeros border it and fill the spare channels.
The matrices are those of `load_filters`, `load_mix` and `load_reduce` in stem_tiles.py, one after another.
"""

import triton
import triton.language as tl

from .stem_tiles import SIDE, element_of, extent, patch_tap, reading_tap

# What one program writes: values of the first two matrices, rows of the third, or a tile of the packed image.
VALUES, REDUCE_ROWS, ROWS, COLUMNS = tl.constexpr(512), tl.constexpr(8), tl.constexpr(8), tl.constexpr(128)


@triton.jit
def _element(weight, output, channel, down, across, inside):
    return tl.load(element_of(weight, output, channel, down, across), inside, 0.0).to(tl.float32)


@triton.jit
def _filters(index, texture, S: tl.constexpr):
    k = index // SIDE % S.hidden_block
    channel, down, across, is_read = patch_tap(index // SIDE // S.hidden_block, index % SIDE, S)
    dy, dx = down - 1, across - 1
    sobel = tl.where(k % 2 == 0, dx * (2 - dy * dy), dy * (2 - dx * dx)).to(tl.float32)
    learnt = _element(texture, k - S.edges, channel, down, across, is_read & (k >= S.edges) & (k < S.hidden))
    return tl.where(is_read & (channel == k // 2), sobel, learnt)


@triton.jit
def _mix(index, edge_mix, fusion, S: tl.constexpr):
    row, column, half = index // SIDE, index % SIDE, S.channels // 2
    channel, k = row % S.block, column % S.hidden_block
    inside = (row // S.block == column // S.hidden_block) & (channel < S.channels) & (k < S.hidden)
    fusion += channel * S.channels
    total = tl.load(fusion + half + k - S.edges, inside & (k >= S.edges), 0.0).to(tl.float32)
    inside &= k < S.edges
    for j in tl.range(S.channels // 2, loop_unroll_factor=8):
        factor = tl.load(fusion + j, inside, 0.0).to(tl.float32)
        total += factor * tl.load(edge_mix + j * S.edges + k, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def _reduce(index, reduce, S: tl.constexpr):
    row, column = index // (4 * S.block), index % (4 * S.block)
    channel, output = row % S.block, column % S.block
    down, across, is_read = reading_tap(row // S.block, column // S.block)
    return _element(reduce, output, channel, down, across, is_read & (channel < S.channels) & (output < S.channels))


@triton.jit
def _write_table(table, statistics, vectors, eps, S: tl.constexpr):
    """`vectors` has four for each BatchNorm. Statistics that are still to come from the batch are left out."""
    column = tl.arange(0, 4 * S.block)
    starts: tl.constexpr = (0, S.edges, S.hidden, S.hidden + S.channels, S.norms)
    rows = ()
    for row in tl.static_range(5):
        values = tl.zeros(column.shape, tl.float32)
        for norm in tl.static_range(len(eps)):
            own = (column >= starts[norm]) & (column < starts[norm + 1])
            if row == 4:
                values = tl.where(own, eps[norm], values)
            elif vectors[4 * norm + row] is not None:
                values += tl.load(vectors[4 * norm + row] + column - starts[norm], own, 0.0).to(tl.float32)
        rows += (values,)  # type: ignore[assignment]
    for row in tl.static_range(5):
        tl.store(table + row * S.norms + column, rows[row], column < S.norms)
    for row in tl.static_range(2):
        tl.store(statistics + row * S.norms + column, rows[2 + row], column < S.norms)


@triton.jit
def _plane(pixels, step, inside, CHANNEL: tl.constexpr, S: tl.constexpr):
    return tl.load(pixels + step * CHANNEL, inside & (S.edges > 2 * CHANNEL), 0.0)


@triton.jit
def _pack(stem, source, tile, S: tl.constexpr):
    rows, columns = extent(stem)
    height, width = 2 * rows + 2, 2 * columns + 2
    down, across = (height + ROWS - 1) // ROWS, (width + COLUMNS - 1) // COLUMNS
    image, top, left = (tile // across // down).to(tl.int64), tile // across % down * ROWS, tile % across * COLUMNS
    pixel = tl.arange(0, ROWS * COLUMNS)
    y, x = top + pixel // COLUMNS - 1, left + pixel % COLUMNS - 1
    inside = (y >= 0) & (y < stem.height) & (x >= 0) & (x < stem.width)
    at = source[0] + image * source[1] + y.to(tl.int64) * source[3] + x.to(tl.int64) * source[4]
    step = tl.cast(source[2], tl.int64)
    even = tl.join(_plane(at, step, inside, 0, S), _plane(at, step, inside, 2, S))
    odd = tl.join(_plane(at, step, inside, 1, S), _plane(at, step, inside, 3, S))
    values = tl.reshape(tl.join(even, odd), (ROWS, 4 * COLUMNS))
    row, value = top + tl.arange(0, ROWS)[:, None], tl.arange(0, 4 * COLUMNS)[None, :]
    target = stem.packed + ((image * height + row) * width + left) * 4 + value
    tl.store(target, values, (row < height) & (value // 8 < (width - left) // 2))


@triton.jit
def stem_pack(stem, image, edge_mix, texture, fusion, reduce, statistics, vectors, eps, S: tl.constexpr):
    """The first program writes the table of norms, if given `statistics`; the next the matrices; the rest the image."""
    program = tl.program_id(0) - 1
    small_programs: tl.constexpr = S.reduce_start // VALUES
    matrix_programs: tl.constexpr = small_programs + 4 * S.block // REDUCE_ROWS
    if program >= matrix_programs:
        _pack(stem, image, program - matrix_programs, S)
    elif program >= small_programs:
        place = (program - small_programs) * (4 * S.block * REDUCE_ROWS) + tl.arange(0, 4 * S.block * REDUCE_ROWS)
        tl.store(stem.matrices + S.reduce_start + place, _reduce(place, reduce, S))
    elif program >= 0:
        index = program * VALUES + tl.arange(0, VALUES)
        if program < S.mix_start // VALUES:
            values = _filters(index, texture, S)
        else:
            values = _mix(index - S.mix_start, edge_mix, fusion, S)
        tl.store(stem.matrices + index, values)
    elif statistics is not None:
        _write_table(stem.norms, statistics, vectors, eps, S)
