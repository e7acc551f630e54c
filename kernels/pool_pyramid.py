"""Three successive 5×5 max-pools are pools of 5, 9 and 13. A program takes a run of one row, with a margin each side.

It reads the 13 rows around it for the maxima down each column, and then widens those along the row.
"""

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.operation import for_inference

from .launch import cdiv, kernel

_SPAN, _MARGIN, _BLOCK = tl.constexpr(32), tl.constexpr(6), tl.constexpr(16)
_RUN = tl.constexpr(_SPAN.value - 2 * _MARGIN.value)


@triton.jit
def _maximum(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def _widen(values, REACH: tl.constexpr):
    """The largest of each value and the two that are `REACH` columns away."""
    column = tl.broadcast_to(tl.arange(0, _SPAN)[:, None], values.shape)
    before = tl.gather(values, tl.maximum(column - REACH, 0), 0)
    return _maximum(_maximum(before, values), tl.gather(values, tl.minimum(column + REACH, _SPAN - 1), 0))


@kernel
def _pool_pyramid(result, source, PITCH: tl.constexpr, height: tl.int32, width: tl.int32, CHANNELS: tl.constexpr):
    blocks: tl.constexpr = (CHANNELS + _BLOCK - 1) // _BLOCK
    runs, run = tl.cdiv(width, _RUN), tl.program_id(0) // blocks
    line, column = run // runs, tl.arange(0, _SPAN)[:, None] - _MARGIN
    y, x = line % height, run % runs * _RUN + column
    channel = tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    pixel = line.to(tl.int64) * width + x
    mask = (x >= 0) & (x < width) & (channel < CHANNELS)
    store_mask = mask & (column >= 0) & (column < _RUN)
    source += pixel * PITCH + channel
    result += pixel * (4 * CHANNELS) + channel
    row_stride = width.to(tl.int64) * PITCH

    column_max = tl.where(mask, tl.load(source, mask).to(tl.float32), -float("inf"))
    levels = (column_max,)
    for reach in tl.static_range(1, _MARGIN + 1):
        above = tl.load(source - tl.minimum(reach, y) * row_stride, mask).to(tl.float32)
        below = tl.load(source + tl.minimum(reach, height - 1 - y) * row_stride, mask).to(tl.float32)
        column_max = tl.where(mask, _maximum(column_max, _maximum(above, below)), -float("inf"))
        if reach % 2 == 0:
            levels += (column_max,)  # type: ignore[assignment]
    over_1, over_5, over_9, over_13 = levels  # type: ignore[misc]
    tl.store(result, over_1, store_mask)
    tl.store(result + CHANNELS, _widen(_widen(over_5, 1), 1), store_mask)
    tl.store(result + 2 * CHANNELS, _widen(_widen(over_9, 1), 3), store_mask)
    tl.store(result + 3 * CHANNELS, _widen(_widen(_widen(over_13, 1), 2), 3), store_mask)


def refusal(x: Tensor) -> str | None:
    return for_inference(x)


def forward(x: Tensor) -> list[Tensor]:
    n, channels, height, width = x.shape
    result = empty_pixels(x, n, 4 * channels, height, width)
    programs = n * height * cdiv(width, _RUN.value) * cdiv(channels, _BLOCK.value)
    _pool_pyramid[(programs,)](result, *pitched(x), height=height, width=width, CHANNELS=channels, num_warps=2)
    return [result]
