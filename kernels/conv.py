"""A convolution for inference, with its bias, activation and skip.

What the dense and depthwise kernels do not take is torch's convolution, and then one pass over its result.
"""

import math
from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, is_channels_last
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.conv import convolve_by_torch
from steelblocks.ops.window import output_shape

from . import conv_dense, conv_depthwise
from .activation import activate
from .conv_window import Window
from .launch import kernel, needs_int64
from .tiles import WARPS, load, locate, program_share, store, tile_maps


@kernel
def _epilogue(sums, skip, bias, pixels: tl.int64, TILE: tl.constexpr, ACTIVATION: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, pixels, TILE)
    values = load(sums, place)
    if bias is not None:
        values += tl.load(bias + channel, channel < TILE.map_channels, 0.0).to(tl.float32)[None, :]
    values = activate(values, ACTIVATION)
    if skip is not None:
        values += load(skip, place)
    store(sums, place, values)


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
) -> list[Tensor]:
    bias = None if bias is None else bias.contiguous()
    shape, window = output_shape(input.shape, weight.shape, window), Window(*window)
    if is_channels_last(input) and math.prod(shape) < 1 << 30 and not needs_int64(input, weight, skip):
        if groups == 1 and conv_dense.is_faster(shape, weight):
            result = empty_pixels(input, *shape)
            return [conv_dense.convolve(result, [input], [1], weight, bias, skip, window, activation)]
        if groups == input.shape[1] == shape[1] and math.prod(weight.shape[2:]) <= conv_depthwise.MAX_TAPS:
            return [conv_depthwise.convolve(empty_pixels(input, *shape), input, weight, bias, skip, window, activation)]
    sums = convolve_by_torch(input, weight, None, window, groups)
    tiling, views = tile_maps((sums, skip))
    _epilogue[tiling.grid](*views, bias, tiling.pixels, tiling.tile, ACTIVATION_CODES[activation], num_warps=WARPS)
    return [sums]
