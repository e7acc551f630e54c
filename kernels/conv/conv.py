"""A convolution for inference, with its bias, activation and skip.

What the dense and depthwise kernels do not take, or take longer over, is torch's convolution and one pass over its
result.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels, is_channels_last
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.conv import convolve_by_torch
from steelblocks.ops.operation import for_inference
from steelblocks.ops.tuning import run_faster
from steelblocks.ops.window import output_shape

from ..activation import finish
from ..launch import kernel, needs_int64
from ..tiles import WARPS, load, locate, program_share, store, tile_maps
from . import dense as conv_dense
from . import depthwise as conv_depthwise
from .window import Window


@kernel
def _epilogue(
    sums, skip, bias, pixels: tl.int64, TILE: tl.constexpr, ACTIVATION: tl.constexpr, SKIP_FIRST: tl.constexpr
):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, pixels, TILE)
    values = load(sums, place)
    if bias is not None:
        values += tl.load(bias + channel, channel < TILE.map_channels, 0.0).to(tl.float32)[None, :]
    if skip is not None:
        skip = load(skip, place)
    store(sums, place, finish(values, skip, ACTIVATION, SKIP_FIRST))


def _by_cudnn(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    window: Window,
    activation: str,
    skip_first: bool,
    groups: int,
) -> Tensor:
    sums = convolve_by_torch(input, weight, None, window, groups)
    tiling, views = tile_maps((sums, skip))
    ending = {"ACTIVATION": ACTIVATION_CODES[activation], "SKIP_FIRST": skip_first}
    _epilogue[tiling.grid](*views, bias, pixels=tiling.pixels, TILE=tiling.tile, **ending, num_warps=WARPS)
    return sums


def pack(weight: Tensor, in_channels: int) -> Tensor:
    """The same weight, laid out as the kernels read it."""
    if weight.shape[:2] == (in_channels, 1):
        return weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
    return weight.contiguous(memory_format=torch.channels_last)


def unless_alike(first: Tensor, *others: Tensor | None) -> str | None:
    if torch.is_autocast_enabled("cpu" if first.is_cpu else "cuda"):
        return "the kernels do not follow autocast"
    are_alike = all(t is None or (t.dtype, t.device) == (first.dtype, first.device) for t in others)
    return None if are_alike else "the tensors differ in dtype or device"


def refusal(
    input: Tensor, weight: Tensor, bias: Tensor | None, skip: Tensor | None, *, activation: str, **options: Any
) -> str | None:
    if activation == "none" and bias is None and skip is None:
        return "there is nothing to fuse with the convolution"
    return for_inference(input, weight, bias, skip) or unless_alike(input, weight, bias, skip)


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    skip: Tensor | None,
    *,
    window: Sequence[int],
    groups: int,
    activation: str,
    skip_first: bool = False,
) -> list[Tensor]:
    bias = None if bias is None else bias.contiguous()
    shape, window = output_shape(input.shape, weight.shape, window), Window(*window)
    operands = weight, bias, skip, window, activation, skip_first
    theirs = functools.partial(_by_cudnn, input, *operands, groups)
    is_dense = groups == 1 and conv_dense.takes(weight)
    is_depthwise = groups == input.shape[1] == shape[1] and math.prod(weight.shape[2:]) <= conv_depthwise.MAX_TAPS
    fits = math.prod(shape) < 1 << 30 and not needs_int64(input, weight, skip)
    if not ((is_dense or is_depthwise) and is_channels_last(input) and fits):
        return [theirs()]

    def ours() -> Tensor:
        if is_dense:
            return conv_dense.convolve(empty_pixels(input, *shape), [input], [1], *operands)
        return conv_depthwise.convolve(empty_pixels(input, *shape), input, *operands)

    layer = weight.shape, window, groups, input.is_contiguous(memory_format=torch.channels_last), skip is None
    return [run_faster(layer, input, ours, theirs, prefer_ours=not is_dense or conv_dense.is_light(shape, weight))]
