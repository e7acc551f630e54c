"""The Sobel stem's passes in Triton: the launches of stem_forward.py and stem_backward.py."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map, is_channels_last
from steelblocks.ops.sobel_stem import operation
from steelblocks.ops.stem_passes import Stem
from steelblocks.ops.track import Running, update

from .dot import conv_precision
from .eca import pool
from .launch import block_size, cdiv, processors
from .statistics import empty_moments, finish_moments, sum_parts
from .stem_backward import stem_branch_gradient, stem_reduction_sums
from .stem_forward import stem_features, stem_moments, stem_result
from .stem_tiles import Arguments, Sizes

# For each block of channels: the pixels in a tile and the warps in a program, forward and then backward.
_LAUNCHES = {16: ((32, 1), (32, 1)), 32: ((64, 4), (64, 4)), 64: ((64, 4), (32, 8)), 128: ((32, 4), (32, 8))}


@functools.cache
def _plan(in_channels: int, channels: int, norms: int, precision: str, backward: bool) -> tuple[Sizes, int]:
    edges, taps = 2 * in_channels, 9 * in_channels
    hidden, block = edges + channels // 2, block_size(channels, 16)
    pixels, warps = _LAUNCHES[block][backward]
    blocks = block_size(taps, 16), block_size(hidden + 1, 16), block, min(block, 32)
    return Sizes(edges, taps, hidden, channels, norms, *blocks, pixels, precision), warps


@functools.cache
def _constant(sizes: Sizes) -> Sizes:
    """Triton 3.6 takes the members of a constant tuple for constants only if each is marked as one."""
    return Sizes._make(map(tl.constexpr, sizes))


class _Passes(Stem):
    def __init__(self, image: Tensor, tensors: Sequence[Any], norms: Tensor) -> None:
        super().__init__(image, tensors, norms)
        self.images, _, height, width = image.shape
        self.area, self.cells = height * width, self.result_shape[2] * self.result_shape[3]
        geometry = *image.stride(), height, width, *self.result_shape[2:]
        self.arguments = Arguments._make((image, *geometry, self.texture, self.mix, norms))
        by_tap = self.reduce.permute(2, 3, 0, 1)
        self.by_tap = by_tap.to(image.dtype, memory_format=torch.contiguous_format, copy=True)

    def _plan(self, backward: bool) -> tuple[Sizes, int, int]:
        """The constants, the warps in a program, and enough bands in each image to fill the device."""
        sizes, warps = _plan(self.image.shape[1], self.channels, self.norms.shape[1], conv_precision(), backward)
        programs = 32 // warps * processors(self.image.device)
        tiles = cdiv(self.cells if backward else self.area, sizes.pixels)
        return sizes, warps, min(tiles, cdiv(programs, self.images * (4 if backward else 1)))

    def _empty(self, *shape: int) -> Tensor:
        return self.norms.new_empty(shape)

    def _dense(self, grad: Tensor) -> Tensor:
        return grad.to(self.image.dtype).contiguous(memory_format=torch.channels_last)

    def moments(self, of_fusion: bool) -> Tensor:
        sizes, warps, bands = self._plan(backward=False)
        moments = empty_moments(self.image, self.images * bands, self.channels if of_fusion else self.hidden)
        stem_moments[(len(moments),)](self.arguments, moments, bands, of_fusion, _constant(sizes), num_warps=warps)
        return finish_moments(moments)

    def result(self) -> tuple[Tensor, Tensor]:
        sizes, warps, bands = self._plan(backward=False)
        features = self.image.new_empty((self.images, self.area, self.channels))
        partials = self._empty(self.images, bands, self.channels)
        stem_features[(self.images * bands,)](
            self.arguments, features, partials, bands, _constant(sizes), num_warps=warps
        )
        pooled = pool(partials, self.attention, self.area)
        result = empty_map(self.image, *self.result_shape)
        steps = (1, self.channels) if is_channels_last(self.image) else (self.cells, 1)
        stem_result[(self.images * cdiv(self.cells, sizes.pixels),)](
            self.arguments, features, self.by_tap, pooled[1], result, *steps, _constant(sizes), num_warps=warps
        )
        return result, pooled

    def reduction_sums(self, grad: Tensor) -> Tensor:
        sizes, warps, bands = self._plan(backward=True)
        filter_sums = self._empty(self.images, bands, 9 * self.channels, self.channels)
        slope_sums = self._empty(self.images, 4 * bands, 4, self.channels)
        stem_reduction_sums[4 * self.images * bands, cdiv(self.channels, sizes.slice_block)](
            self.arguments,
            self._dense(grad),
            self.by_tap,
            filter_sums,
            slope_sums,
            bands,
            _constant(sizes),
            num_warps=warps,
        )
        return torch.cat([filter_sums.sum(1), slope_sums.sum(1)], 1)

    def _descend(self, grad: Tensor, gates: Tensor, corrections: Tensor, hidden_grad: Tensor | None) -> Any:
        """Fills `hidden_grad`, or without one gives the programs' partial sums."""
        sizes, warps, bands = self._plan(backward=True)
        programs, rows = 4 * self.images * bands, self.channels + 2 + 2 * sizes.taps
        partials = self._empty(programs, rows, sizes.hidden_block) if hidden_grad is None else None
        inputs = self.arguments, self._dense(grad), self.by_tap, *gates, corrections
        stem_branch_gradient[(programs,)](*inputs, partials, hidden_grad, bands, _constant(sizes), num_warps=warps)
        return partials

    def branch_sums(self, grad: Tensor, gates: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor]:
        sums = sum_parts(self._descend(grad, gates, corrections, None))
        by_grad, by_value = sums[self.channels + 2 :].t().chunk(2, 1)
        patch_sums = torch.cat([by_grad[self.edges : self.hidden], by_value[self.edges : self.hidden + 1]])
        return sums[: self.channels + 2, : self.hidden], patch_sums

    def image_gradient(self, grad: Tensor, gates: Tensor, corrections: Tensor, filters: Tensor) -> Tensor:
        hidden_grad = self.image.new_empty((self.images, *self.image.shape[2:], self.hidden))
        self._descend(grad, gates, corrections, hidden_grad)
        return F.conv_transpose2d(hidden_grad.permute(0, 3, 1, 2), filters.to(self.image.dtype), padding=1)


def forward(*tensors: Any, eps: Sequence[float], running: Sequence[Running | None] = ()) -> list[Tensor]:
    outputs = _Passes.forward(*tensors, eps=eps)
    for statistics, buffers in zip(operation.by_norm(outputs[1], *tensors), running, strict=False):
        if buffers is not None:
            update(statistics, buffers, "reference")
    return outputs


backward = _Passes.backward
