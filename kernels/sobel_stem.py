"""The Sobel stem in Triton: the launches of stem_packing.py, stem_forward.py and stem_backward.py.

The passes are those of ops/stem_passes.py. Here the algebra between them runs in kernels too, to save its launches.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map, is_channels_last

from .dot import conv_precision
from .eca import gate_grid, pool
from .launch import block_size, cdiv, processors
from .statistics import empty_moments, merge_moments, sum_parts
from .stem_backward import stem_branch_gradient, stem_gate_gradients, stem_reduction_sums, stem_weight_gradients
from .stem_forward import stem_features, stem_moments, stem_result
from .stem_packing import COLUMNS, REDUCE_ROWS, ROWS, VALUES, stem_pack
from .stem_tiles import SIDE, Arguments, Sizes


class Launch(NamedTuple):
    cells: int  # in a tile
    stages: int
    resident: int  # programs on a multiprocessor
    chunk: int = 0  # of the stride-2 filter's columns; in `stem_result` of its rows, and 0 keeps it whole


class Launches(NamedTuple):
    moments: Launch
    features: Launch
    result: Launch
    reduction: Launch
    branches: Launch


def _launches(block: int, dtype: torch.dtype) -> Launches:
    if dtype == torch.float32:
        narrow = Launch(32, 2, 2)
        return Launches(narrow, narrow, Launch(64, 2, 4, min(block, 32)), Launch(32, 1, 2, 64), Launch(16, 1, 2, 64))
    forward = Launch(64, 3, 4) if block <= 64 else Launch(32, 3, 3)
    result = Launch(64, 2, 4) if block == 16 else Launch(64, 2, 2) if block == 32 else Launch(128, 3, 2, 32)
    reduction = Launch(32, 3, 2, min(4 * block, 128))
    branches = (
        Launch(32, 3, 2, 4 * block) if block <= 32 else Launch(32, 2, 2, 256) if block == 64 else Launch(16, 1, 2, 64)
    )
    return Launches(forward, forward, result, reduction, branches)


@functools.cache
def _plan(
    in_channels: int, channels: int, norms: int, dtype: torch.dtype, precision: str
) -> tuple[Sizes, Sizes, Launches]:
    """The sizes come twice: Triton 3.6 takes a constant tuple's members for constants only if each is marked as one."""
    edges, side = 2 * in_channels, SIDE.value
    hidden = edges + channels // 2
    block = block_size(max(channels, hidden + 1), 16)
    hidden_block, rows = min(block, side), max(block, side)
    starts = 4 * hidden_block * side, (4 * hidden_block + rows) * side
    counts = edges, 9 * in_channels, hidden, channels, hidden + (norms - 2) * channels
    staged = dtype != torch.float32 or (precision == "tf32" and block == 16)
    sizes = Sizes(*counts, hidden_block, block, rows, rows // block, *starts, precision, staged)
    return sizes, Sizes._make(map(tl.constexpr, sizes)), _launches(block, dtype)


def _strided(x: Tensor) -> tuple[Any, ...]:
    return x, *x.stride()


class _Passes:
    """Packs the image and the weights. Without the table of `norms`, it also writes that and `statistics`."""

    def __init__(self, image: Tensor, tensors: Sequence[Any], eps: Sequence[float], norms: Tensor | None) -> None:
        edge_mix, self.texture, fusion, attention, reduce, *vectors = tensors
        self.edge_mix, self.fusion = edge_mix.contiguous(), fusion.contiguous()
        self.attention = None if attention is None else attention.contiguous()
        self.from_batch = [mean is None for mean in vectors[2:12:4]]
        self.image, self.device = image, image.device
        self.images, in_channels, height, width = image.shape
        self.area, self.rows, self.columns = height * width, cdiv(height, 2), cdiv(width, 2)
        precision = conv_precision() if image.dtype == torch.float32 else "ieee"
        self.sizes, self.constants, self.launches = _plan(in_channels, len(reduce), len(eps), image.dtype, precision)
        self.groups = 4 // self.sizes.phases

        table: tuple[Any, ...] = None, None, None
        if norms is None:
            norms = image.new_empty((5, self.sizes.norms), dtype=torch.float32)
            self.statistics = norms.new_empty((2, self.sizes.norms))
            table = self.statistics, tuple(v if v is None else v.contiguous() for v in vectors), tuple(map(float, eps))
        padded, values = (2 * self.rows + 2, 2 * self.columns + 2), self.sizes.reduce_start + 16 * self.sizes.block**2
        self.norms = norms
        self.stem = Arguments(image.new_empty((self.images, *padded, 4)), image.new_empty(values), norms, height, width)
        tiles = self.images * cdiv(padded[0], ROWS.value) * cdiv(padded[1], COLUMNS.value)
        sources = _strided(image), self.edge_mix, _strided(self.texture), self.fusion, _strided(reduce)
        matrix_programs = self.sizes.reduce_start // VALUES.value + 4 * self.sizes.block // REDUCE_ROWS.value
        stem_pack[(1 + matrix_programs + tiles,)](self.stem, *sources, *table, self.constants)

    def _bands(self, launch: Launch, pieces: int) -> int:
        """The most in each image that the device holds at once, with `pieces` programs to a band."""
        fitting = launch.resident * processors(self.device) // (self.images * pieces)
        return max(1, min(fitting, self.rows * cdiv(self.columns, launch.cells)))

    def moments(self, of_fusion: bool) -> Tensor:
        launch = self.launches.moments
        bands = self._bands(launch, self.groups)
        parts = self.images * bands
        moments = empty_moments(self.image, 4 * parts, self.sizes.channels if of_fusion else self.sizes.hidden)
        stem_moments[(parts * self.groups,)](self.stem, moments, of_fusion, bands, *launch[:2], self.constants)
        return merge_moments(moments)

    def result(self) -> tuple[Tensor, Tensor]:
        channels, launch = self.sizes.channels, self.launches.features
        bands = self._bands(launch, self.groups)
        features = self.image.new_empty((self.images, self.area, channels))
        partials = self.norms.new_empty((self.images, bands * self.groups, channels))
        stem_features[(self.images * bands * self.groups,)](
            self.stem, features, partials, bands, *launch[:2], self.constants
        )
        pooled = pool(partials, self.attention, self.area)
        result, launch = empty_map(self.image, self.images, channels, self.rows, self.columns), self.launches.result
        bands, layout = self._bands(launch, 1), is_channels_last(self.image)
        stem_result[(self.images * bands,)](
            self.stem, features, pooled, result, layout, bands, *launch[:2], launch.chunk, self.constants
        )
        return result, pooled

    def reduction_sums(self, grad: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        sizes, launch = self.sizes, self.launches.reduction
        pieces, slices = self.groups * 4 * sizes.block // launch.chunk, sizes.rows // SIDE.value
        bands = self._bands(launch, pieces * slices)
        filter_sums = self.norms.new_empty((self.images * bands, sizes.channels, 3, 3, sizes.channels))
        channel_sums = self.norms.new_empty((self.images, bands * pieces, 5, sizes.channels))
        stem_reduction_sums[(self.images * bands * pieces * slices,)](
            self.stem, grad, gates, filter_sums, channel_sums, bands, *launch[:2], launch.chunk, self.constants
        )
        return filter_sums, channel_sums

    def through_gates(self, channel_sums: Tensor, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets; and the gradients of the fusion's BatchNorm's weight and bias and of ECA's weight, in a row."""
        images, bands, _, channels = channel_sums.shape
        grid, size = gate_grid(images, channels), 0 if self.attention is None else self.attention.numel()
        offsets = pooled.new_empty((images, channels))
        partials = pooled.new_empty((images * grid[1], 2 * channels + size))
        stem_gate_gradients[grid](
            channel_sums,
            pooled,
            self.attention,
            offsets,
            partials,
            bands,
            1 / self.area,
            size,
            self.constants,
            num_warps=8,
        )
        return offsets, sum_parts(partials)

    def _shares(self) -> tuple[float, ...]:
        return tuple(used / (self.images * self.area) for used in self.from_batch)

    def _descend(self, inputs: Sequence[Tensor], bands: int, sums: Tensor, hidden_grad: Tensor | None) -> None:
        launch = self.launches.branches
        stem_branch_gradient[(self.images * bands * self.groups,)](
            self.stem, *inputs, sums, hidden_grad, self._shares(), bands, *launch[:2], launch.chunk, self.constants
        )

    def branch_sums(self, inputs: Sequence[Tensor]) -> Tensor:
        sizes, bands = self.sizes, self._bands(self.launches.branches, self.groups)
        partials = self.norms.new_empty(
            (4 * self.images * bands, 2 + sizes.channels + 2 * sizes.taps, sizes.hidden + 1)
        )
        self._descend(inputs, bands, partials, None)
        return sum_parts(partials)

    def weight_gradients(self, sums: Tensor) -> list[Tensor]:
        edge_mix, texture, fusion = grads = [torch.empty_like(w) for w in (self.edge_mix, self.texture, self.fusion)]
        weights = self.edge_mix, self.fusion
        stem_weight_gradients[(self.sizes.channels // 2,)](
            self.stem, sums, *weights, edge_mix, _strided(texture), fusion, self._shares()[1], self.constants
        )
        return grads

    def image_gradient(self, inputs: Sequence[Tensor], sums: Tensor) -> Tensor:
        (_, channels, height, width), hidden = self.image.shape, self.sizes.hidden
        hidden_grad = self.image.new_empty((self.images, height, width, hidden))
        self._descend(inputs, self._bands(self.launches.branches, self.groups), sums, hidden_grad)
        first_phase = self.stem.matrices[: hidden * SIDE.value].view(hidden, 4, 4, 4)
        filters = first_phase[:, :3, :3, :channels].permute(0, 3, 1, 2)
        return F.conv_transpose2d(hidden_grad.permute(0, 3, 1, 2), filters, padding=1)


def forward(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> list[Tensor]:
    passes = _Passes(image, tensors, eps, None)
    (edges, texture, fusion), sizes, norms = passes.from_batch, passes.sizes, passes.norms
    if edges or texture:
        columns = slice(0 if edges else sizes.edges, sizes.hidden if texture else sizes.edges)
        norms[2:4, columns] = passes.moments(of_fusion=False)[:, columns]
    if fusion:
        norms[2:4, sizes.hidden : sizes.hidden + sizes.channels] = passes.moments(of_fusion=True)
    result, pooled = passes.result()
    if edges or texture or fusion:
        passes.statistics.copy_(norms[2:4])
    return [result, passes.statistics, norms, pooled]


def backward(
    grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], image: Tensor, *tensors: Any, eps: Sequence[float]
) -> list[Tensor | None]:
    _, norms, pooled = extras
    passes = _Passes(image, tensors, eps, norms)
    channels, edges, hidden = passes.sizes.channels, passes.sizes.edges, passes.sizes.hidden
    grad, gates = grad.to(image.dtype).contiguous(memory_format=torch.channels_last), pooled[1]
    filter_sums, channel_sums = passes.reduction_sums(grad, gates)
    offsets, fusion_sums = passes.through_gates(channel_sums, pooled)

    grads: list[Tensor | None] = [None] * len(needs)
    if any(needs[:4]) or any(needs[6:14]):
        inputs = grad, gates, offsets, fusion_sums
        sums = passes.branch_sums(inputs)
        grads[0] = passes.image_gradient(inputs, sums) if needs[0] else None
        grads[1:4] = passes.weight_gradients(sums)
        grads[6:8], grads[10:12] = sums[:2, :edges].unbind(), sums[:2, edges:hidden].unbind()
    grads[14], grads[15], attention = fusion_sums.split_with_sizes(
        (channels, channels, len(fusion_sums) - 2 * channels)
    )
    grads[4], grads[5] = attention[None, None], sum_parts(filter_sums).permute(0, 3, 1, 2)
    return [g if need else None for g, need in zip(grads, needs, strict=True)]
