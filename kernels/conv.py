"""For inference: torch's convolution, then the bias, the activation and the skip in one pass over its result."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.conv import convolve_by_torch

from .activation import activate
from .tiles import WARPS, load, locate, program_share, store, tile_maps


@triton.jit
def _epilogue(sums, skip, bias, extent, TILE: tl.constexpr, ACTIVATION: tl.constexpr):
    tile, _, channel = program_share(TILE)
    place = locate(tile, channel, extent, TILE)
    values = load(sums, place)
    if bias is not None:
        values += tl.load(bias + channel, channel < TILE[0], 0.0).to(tl.float32)[None, :]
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
    sums = convolve_by_torch(input, weight, None, window, groups)
    tiling, views = tile_maps((sums, skip))
    bias = None if bias is None else bias.contiguous()
    _epilogue[tiling.grid](*views, bias, tiling.extent, tiling.tile, ACTIVATION_CODES[activation], num_warps=WARPS)
    return [sums]
