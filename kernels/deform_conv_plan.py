"""How a deformable convolution is cut into tiles and programs."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from steelblocks.ops.window import is_depthwise

from .deform_conv_sampling import Layer, Tile
from .launch import block_size, cdiv, needs_int64, processors

Sizes = tuple[int, int, int, int, int]


def describe(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    others: Sequence[Tensor | None],
) -> tuple[Layer, Sizes]:
    """`others` are the remaining tensors that the kernels will address."""
    images, channels, height, width = input.shape
    outputs, weight_span, rows, columns = weight.shape
    _, offset_channels, out_height, out_width = offset.shape
    if is_depthwise(input, weight):
        weight_span = channels
    taps = rows * columns
    offset_span = channels // (offset_channels // (2 * taps))
    spans = weight_span, outputs // (channels // weight_span), offset_span, math.gcd(weight_span, offset_span)
    wide = needs_int64(input, offset, weight, *others)
    layer = Layer._make((channels, outputs, *spans, taps, columns, *stride, *padding, *dilation, wide))
    return layer, (height, width, out_height, out_width, images * out_height * out_width)


def _tile(layer: Layer, pixels: int, narrowest: int, widest: int, outputs: int) -> Tile:
    """A tile whose segments × channels number from `narrowest` to `widest`."""
    channels, segments = block_size(layer.segment, 1, widest), 1
    if layer.segment == layer.offset_span:  # otherwise two segments would write one offset's gradient
        segments = block_size(layer.weight_span // layer.segment, 1, min(widest // channels, 16))
    channels = max(channels, narrowest // segments)
    chunks = cdiv(layer.segment, channels)
    return Tile(
        pixels, segments, channels, chunks, cdiv(layer.weight_span // layer.segment, segments) * chunks, outputs
    )


@functools.lru_cache(1024)
def depthwise_tile(layer: Layer, widest: int) -> Tile:
    """Gives each of 128 threads one 16-byte load's worth of channels, or fewer if they must be read one by one."""
    tile = _tile(layer, 0, 1, widest, 0)
    return tile._replace(pixels=128 * max(math.gcd(layer.segment, 8), 2) // (tile.segments * tile.channels) or 1)


@functools.lru_cache(1024)
def dense_tile(layer: Layer, dtype: torch.dtype, pixels: int, outputs: int) -> Tile:
    half = dtype != torch.float32
    widest = 32 if half and layer.segment % 8 == 0 else 16  # otherwise each value takes more registers
    return _tile(layer, pixels, 16, widest, block_size(layer.output_span, 16, outputs if half else outputs // 2))


def tap_sets(layer: Layer, programs: int, device: torch.device) -> int:
    """Into how many equal sets to divide the taps of a small, deep layer, whose tiles alone leave the device idle."""
    if layer.wide or programs > processors(device) or layer.weight_span < 64:
        return 1
    most = min(4 * processors(device) // programs, layer.taps)
    return max(sets for sets in range(1, most + 1) if layer.taps % sets == 0)


def runs(tiles: int, programs: int, per_processor: int, device: torch.device) -> tuple[int, int]:
    """For a sum over tiles with `programs` to each part: the number of parts, and the tiles in each."""
    run = cdiv(tiles, max(per_processor * processors(device) // programs, 1))
    return cdiv(tiles, run), run
