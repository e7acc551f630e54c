"""How a deformable convolution is cut into tiles and programs."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from steelblocks.ops.window import is_depthwise

from ..launch import block_size, cdiv, needs_int64, processors
from .sampling import Layer, Sizes, Tile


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
    _, channels, height, width = input.shape
    outputs, group_channels, kernel_height, kernel_width = weight.shape
    _, coordinates, out_height, out_width = offset.shape
    if is_depthwise(input, weight):
        group_channels = channels
    taps = kernel_height * kernel_width
    offset_channels = channels // (coordinates // (2 * taps))
    (stride_y, stride_x), (padding_y, padding_x), (dilation_y, dilation_x) = stride, padding, dilation
    layer = Layer(
        channels=channels,
        outputs=outputs,
        group_channels=group_channels,
        group_outputs=outputs // (channels // group_channels),
        offset_channels=offset_channels,
        segment=math.gcd(group_channels, offset_channels),
        taps=taps,
        kernel_width=kernel_width,
        stride_y=stride_y,
        stride_x=stride_x,
        padding_y=padding_y,
        padding_x=padding_x,
        dilation_y=dilation_y,
        dilation_x=dilation_x,
        int64=needs_int64(input, offset, weight, *others),
    )
    return layer, Sizes(height, width, out_height, out_width, out_height * out_width)


def _tile(layer: Layer, pixels: int, narrowest: int, widest: int, outputs: int) -> Tile:
    """A tile whose segments × channels number from `narrowest` to `widest`."""
    channels, segments = block_size(layer.segment, 1, widest), 1
    if layer.segment == layer.offset_channels:  # otherwise two segments would write one offset's gradient
        segments = block_size(layer.group_channels // layer.segment, 1, min(widest // channels, 16))
    channels = max(channels, narrowest // segments)
    chunks = cdiv(layer.segment, channels)
    blocks = cdiv(layer.group_channels // layer.segment, segments) * chunks
    return Tile(pixels, segments, channels, chunks, blocks, outputs)


@functools.lru_cache(1024)
def depthwise_tile(layer: Layer, widest: int) -> Tile:
    """Gives each of 128 threads one 16-byte load's worth of channels, or fewer if they must be read one by one."""
    tile = _tile(layer, pixels=0, narrowest=1, widest=widest, outputs=0)
    return tile._replace(pixels=128 * max(math.gcd(layer.segment, 8), 2) // (tile.segments * tile.channels) or 1)


@functools.lru_cache(1024)
def dense_tile(layer: Layer, dtype: torch.dtype, pixels: int, outputs: int) -> Tile:
    half = dtype != torch.float32
    widest = 32 if half and layer.segment % 8 == 0 else 16  # otherwise each value takes more registers
    outputs = block_size(layer.group_outputs, 16, outputs if half else outputs // 2)
    return _tile(layer, pixels, narrowest=16, widest=widest, outputs=outputs)


def tap_sets(layer: Layer, programs: int, device: torch.device) -> int:
    """Into how many equal sets to divide the taps of a small, deep layer, whose tiles alone leave the device idle."""
    if layer.int64 or programs > processors(device) or layer.group_channels < 64:
        return 1
    most = min(4 * processors(device) // programs, layer.taps)
    return max(sets for sets in range(1, most + 1) if layer.taps % sets == 0)


def runs(tiles: int, programs: int, device: torch.device, per_processor: int) -> tuple[int, int]:
    """For a sum over tiles with `programs` to each part: the number of parts, and the tiles in each."""
    run = cdiv(tiles, max(per_processor * processors(device) // programs, 1))
    return cdiv(tiles, run), run
