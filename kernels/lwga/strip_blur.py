"""The strip gate's 3×3 max-pool and its blur at stride 3, forward and backward, as parts of kernels.

A thread works on a cell: coarse pixel (i, j), and the 3×3 fine pixels from (3i, 3j) on. Forward saves a byte for each
fine pixel, the place of its window's first maximum as 3·row + column. Backward gathers by those places.
"""

# Kernels build tuples in unrolled loops, which mypy takes for changes of type.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from ..neighbours import dense, load_near, mask_near, pointers_near, spot_at

_LOWEST = tl.constexpr(-float("inf"))
_NO_PLACE = tl.constexpr(9)


@triton.jit
def coarse_size(size):
    return (size + 2) // 3


@triton.jit
def cells_at(site, height, width, CHANNELS: tl.constexpr):
    """The site's spot in the coarse maps of a height × width input."""
    return spot_at(site, site.y, site.x, coarse_size(height), coarse_size(width), site.channel, CHANNELS)


@triton.jit
def _blur_weight(coarse, size, OFFSET: tl.constexpr):
    """What fine index 3·coarse + OFFSET counts for, if there is one. OFFSET is from −2 to 2.

    The blur is (1, 3, 3, 1)/8 from −1 on. A tap past either end is reflected, and adds to the one that it lands on.
    """
    left = size - 3 * coarse
    if OFFSET == -2:
        weight = tl.where(left == 1, 0.125, 0.0)
    elif OFFSET == -1:
        weight = tl.where(left == 1, 0.5, 0.125)
    elif OFFSET == 0:
        weight = tl.where(left == 2, 0.5, tl.where(size == 1, 1.0, 0.375))
    elif OFFSET == 1:
        weight = tl.where(coarse == 0, 0.5, 0.375)
    else:
        weight = tl.full(left.shape, 0.125, tl.float32)
    return weight[:, None]


@triton.jit
def _patch_start(coarse, size):
    """The first of the four fine indices that the blur reads. Reflection moves it back if 3·coarse is the last."""
    return 3 * coarse - 1 - (size - 3 * coarse == 1).to(tl.int32)


@triton.jit
def _patch_weight(coarse, size, INDEX: tl.constexpr):
    moved = (size - 3 * coarse == 1)[:, None]
    return tl.where(moved, _blur_weight(coarse, size, INDEX - 2), _blur_weight(coarse, size, INDEX - 1))


@triton.jit
def _first_maximum(values, places):
    """The greatest of three values, or NaN, and the place of the first that holds it."""
    best = tl.maximum(tl.maximum(values[0], values[1], tl.PropagateNan.ALL), values[2], tl.PropagateNan.ALL)
    return best, tl.where(values[0] == best, places[0], tl.where(values[1] == best, places[1], places[2]))


@triton.jit
def pool_and_blur(input, places, site, height, width, CHANNELS: tl.constexpr):
    """The blurred tile. Writes the places of the cells' own fine pixels."""
    top, left = _patch_start(site.y, height), _patch_start(site.x, width)
    patch = spot_at(site, top, left, height, width, site.channel, CHANNELS)
    total = tl.zeros(patch.place.mask.shape, tl.float32)
    maxima, columns = (), ()  # of three pixels side by side, four to a row, from the row above the patch on
    for row in tl.static_range(-1, 5):
        line = ()
        for dx in tl.static_range(-1, 5):
            line += (load_near(input, patch, row, dx, _LOWEST),)
        for dx in tl.static_range(4):
            best, column = _first_maximum(line[dx : dx + 3], (0, 1, 2))
            maxima += (best,)
            columns += (column,)
        if row > 0:  # which completes the windows of the row before
            blurred = tl.zeros_like(total)
            for dx in tl.static_range(4):
                best, place = _first_maximum(
                    (maxima[dx - 12], maxima[dx - 8], maxima[dx - 4]),
                    (columns[dx - 12], columns[dx - 8] + 3, columns[dx - 4] + 6),
                )
                inside = mask_near(patch, row - 1, dx)
                blurred += _patch_weight(site.x, width, dx) * tl.where(inside, best, 0.0)
                if row > 1 and dx > 0:
                    own = ((top + (row - 1) >= 3 * site.y) & (left + dx >= 3 * site.x))[:, None]
                    tl.store(pointers_near(dense(places, CHANNELS), patch, row - 1, dx), place, inside & own)
            total += _patch_weight(site.y, height, row - 1) * blurred
    return total


@triton.jit
def _unblurred(grads, coarse, size, OFFSET: tl.constexpr):
    """The gradient at fine index 3·coarse + OFFSET, from those at the coarse index before, at it, and after."""
    total = tl.zeros_like(grads[0])
    for step in tl.static_range(-1, 2):
        if OFFSET - 3 * step >= -2 and OFFSET - 3 * step <= 2:
            total += _blur_weight(coarse + step, size, OFFSET - 3 * step) * grads[step + 1]
    return total


@triton.jit
def add_pooled_grads(totals, grad_blurred, places, site, fine, CHANNELS: tl.constexpr):
    """`totals`, a tile for each of the cells' nine pixels, plus what the 5×5 windows around them send there.

    `fine` is the spot of the cells' first pixels.
    """
    cells, coarse_rows = cells_at(site, fine.height, fine.width, CHANNELS), ()
    for dy in tl.static_range(-1, 2):
        row = ()
        for dx in tl.static_range(-1, 2):
            row += (load_near(dense(grad_blurred, CHANNELS), cells, dy, dx),)
        coarse_rows += (row,)
    for y in tl.static_range(-1, 4):
        row = ()
        for k in tl.static_range(3):
            row += (_unblurred((coarse_rows[0][k], coarse_rows[1][k], coarse_rows[2][k]), site.y, fine.height, y),)
        for x in tl.static_range(-1, 4):
            grad = _unblurred(row, site.x, fine.width, x)
            place = tl.load(pointers_near(dense(places, CHANNELS), fine, y, x), mask_near(fine, y, x), _NO_PLACE)
            added = ()
            for pixel in tl.static_range(9):
                added += (_add_if_chosen(totals[pixel], grad, place, pixel // 3 - y + 1, pixel % 3 - x + 1),)
            totals = added
    return totals


@triton.jit
def _add_if_chosen(total, grad, place, ROW: tl.constexpr, COLUMN: tl.constexpr):
    """For a pixel at (ROW, COLUMN) from a window's first corner, which may be outside the window."""
    if (ROW >= 0 and ROW < 3) and (COLUMN >= 0 and COLUMN < 3):
        total = tl.where(place == 3 * ROW + COLUMN, total + grad, total)
    return total
