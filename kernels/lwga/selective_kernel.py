"""x + unpool(K(pool(x))), in five launches forward and six backward.

Forward: the pool with `project_in`; `near`; `far`; the reductions with their summary; all the rest. Backward mirrors
those, with one launch for every weight's partial sums before the last, which finishes them.
"""

import itertools
import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_pixels
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.lwga.pool import pooled_size
from steelblocks.ops.lwga.selective_kernel import (
    FAR_SIZE,
    NEAR_SIZE,
    SELECT_SIZE,
    Layers,
    Saved,
    empty_saved,
    layers_of,
    weight_shapes,
)

from ..dot import conv_precision
from ..launch import Launch, block_size, cdiv, planned, processors
from ..stencil import band_tiling, stencil_of
from ..tiles import Tile, flat_view
from . import selective_backward as backwards
from . import selective_forward as forwards
from .selective_tiles import FAR, FAR_TAPS, LANES, NEAR, NEAR_TAPS, SELECT, SELECT_TAPS, Unit


class _Sizes:
    """What the launches of both passes follow from."""

    def __init__(self, x: Tensor, select_weight: Tensor, precision: str) -> None:
        self.images, channels, height, width = x.shape
        self.fine, self.pooled = (height, width), (pooled_size(height), pooled_size(width))
        block, half = block_size(channels, 16), channels // 2
        self.unit = Unit(
            channels, half, block_size(half, 16), tl.constexpr(precision), not select_weight.is_contiguous()
        )
        self.warps = 4 if block <= 32 else 8
        per_warp = 256 if x.dtype == torch.float32 and precision == "tf32x3" else 512  # which holds each operand twice
        self.tile = Tile(max(16, min(64, per_warp * self.warps // block)), block, channels, 1)
        self.select = stencil_of(SELECT_SIZE, rows=1)
        self.near_bands, self.far_bands = [band_tiling(self.images, channels, *self.pooled, s) for s in (NEAR, FAR)]
        self.pooled_tiles = self.images * cdiv(math.prod(self.pooled), self.tile.pixels)
        self.covering_tiles = self.images * cdiv(cdiv(height, 2) * cdiv(width, 2), self.tile.pixels)

    def over_pixels(self, kernel: object, programs: int, *sizes: object) -> Launch:
        return Launch(kernel, (programs,), *sizes, self.unit, self.tile, num_warps=self.warps)

    def filters(self, kernel: object, *last: object) -> list[Launch]:
        """For `near` and for `far`. Given no limit, the assembler may spill to save a few registers."""
        return [
            Launch(kernel, bands.grid, *self.pooled, first_tap, stencil, bands.tile, *last, maxnreg=128)
            for bands, first_tap, stencil in ((self.near_bands, 0, NEAR), (self.far_bands, NEAR_TAPS.value, FAR))
        ]


class _Forward(_Sizes):
    def __init__(self, x: Tensor, select_weight: Tensor, precision: str, activation: str) -> None:
        super().__init__(x, select_weight, precision)
        taps = (NEAR_TAPS.value + FAR_TAPS.value) * self.unit.channels + SELECT_TAPS.value * LANES.value
        listers = cdiv(taps, forwards.LISTED.value)
        self.features = self.over_pixels(
            forwards._selective_features, listers + self.pooled_tiles, listers, *self.fine, ACTIVATION_CODES[activation]
        )
        self.near, self.far = self.filters(forwards._selective_filter)
        self.summary = self.over_pixels(forwards._selective_summary, self.pooled_tiles, *self.fine)
        self.output = self.over_pixels(forwards._selective_output, self.covering_tiles, *self.fine, self.select)


class _Backward(_Sizes):
    def __init__(
        self, x: Tensor, select_weight: Tensor, precision: str, activation: str, needs: Sequence[bool]
    ) -> None:
        super().__init__(x, select_weight, precision)
        channels, half, tiles = self.unit.channels, self.unit.half, self.pooled_tiles
        self.output = self.over_pixels(backwards._selective_output_grads, tiles, *self.fine)
        self.summary = self.over_pixels(backwards._selective_summary_grads, tiles, *self.fine, self.select)
        self.near, self.far = self.filters(backwards._selective_filter_grad, ACTIVATION_CODES[activation])

        sizes = tuple(size for shape in weight_shapes(channels) for size in (math.prod(shape), shape[0]))
        *self.starts, pitch = list(itertools.accumulate(sizes, initial=0))[::2]
        wide, narrow = block_size(channels, 16, 32), block_size(half, 16, 32)
        products, bands = backwards.Products(1024 // wide, wide, narrow), self.far_bands.tile
        square, oblong = cdiv(channels, wide) ** 2, cdiv(channels, wide) * cdiv(half, narrow)
        near, far = NEAR_SIZE * bands.channel_blocks, FAR_SIZE * bands.channel_blocks
        counts = Layers(square, near, far, oblong, oblong, SELECT_SIZE, oblong, square)
        *self.first_jobs, jobs = itertools.accumulate(counts, initial=0)
        parts = min(self.far_bands.tiles, max(2, 12 * processors(x.device) // jobs))
        self.partials_shape = parts, pitch
        select_bands = band_tiling(self.images, LANES.value, *self.pooled, SELECT).tile
        self.weights = Launch(
            backwards._selective_weight_grads,
            (parts, jobs),
            *(pitch, self.images, *self.pooled, NEAR, FAR, bands, SELECT, select_bands, products, self.unit),
        )

        summed = 32 if channels <= 32 else 128
        finishers = cdiv(pitch, summed) * any(needs[1:])
        self.input = self.over_pixels(
            backwards._selective_input_grad,
            finishers + self.covering_tiles * needs[0],
            *(parts, pitch, finishers, *self.fine, sizes, summed),
        )


def _readable(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Only the select convolution's weight lies otherwise when it is channels-last, and the kernels take that too."""
    return [
        t if t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last) else t.contiguous()
        for t in tensors
    ]


def refusal(x: Tensor, *tensors: Tensor, activation: str) -> str | None:
    return "a program holds all the channels of its pixels, 256 at most" if x.shape[1] > 256 else None


def forward(x: Tensor, *tensors: Tensor, activation: str) -> list[Tensor]:
    input, weights, precision = flat_view(x), _readable(tensors), conv_precision()
    layers = layers_of(weights)
    settings = x.shape, x.device, precision, activation
    plan = planned(_Forward, (input.pointer, *weights), settings, x, layers.select.weight, precision, activation)
    result, saved = empty_pixels(x, *x.shape), empty_saved(x)
    reduced = saved.near_reduced, saved.far_reduced
    plan.features(
        *(input, layers.project_in, layers.near.weight, layers.far.weight, layers.select.weight),
        *(saved.pooled, saved.winners, saved.hidden, saved.features, saved.taps),
    )
    plan.near(saved.features, saved.taps, layers.near.bias, saved.near)
    plan.far(saved.near, saved.taps, layers.far.bias, saved.far)
    plan.summary(saved.near, saved.far, layers.reduce_near, layers.reduce_far, *reduced, saved.summary, saved.holders)
    plan.output(
        *(input, saved.winners, saved.features, *reduced, saved.summary, saved.taps),
        *(layers.select.bias, layers.expand, layers.project_out),
        *(saved.gates, saved.blended, saved.gated, result),
    )
    return [result, *saved]


def backward(
    grad_output: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], x: Tensor, *tensors: Tensor, activation: str
) -> list[Tensor | None]:
    grad, weights, precision = flat_view(grad_output), _readable(tensors), conv_precision()
    saved, layers = Saved(*extras), layers_of(weights)
    settings = x.shape, x.device, precision, activation, needs[0], any(needs[1:])
    plan = planned(
        _Backward, (grad.pointer, *weights, *saved), settings, x, layers.select.weight, precision, activation, needs
    )
    # The gradient at each layer's output. Those of `project_in` and `near` are summed up in place.
    whole, half = saved.hidden, saved.blended
    at = Layers(*map(torch.empty_like, (whole, whole, whole, half, half, saved.summary, whole, whole)))
    grad_blended = torch.empty_like(half)
    plan.output(
        *(grad, saved.winners, saved.features, saved.near_reduced, saved.far_reduced, saved.gates, saved.blended),
        *(layers.expand, layers.project_out.weight),
        *(at.project_out, at.expand, at.project_in, grad_blended, at.select),
    )
    plan.summary(
        *(at.select, grad_blended, saved.gates, saved.holders, saved.taps),
        *((layers.reduce_near.weight, layers.reduce_far.weight), (at.reduce_near, at.reduce_far), (at.near, at.far)),
    )
    plan.far(at.far, saved.taps, None, at.near)
    plan.near(at.near, saved.taps, saved.hidden, at.project_in)
    grad_input, partials, grads = empty_pixels(x, *x.shape) if needs[0] else None, None, None
    if any(needs[1:]):
        partials, grads = saved.taps.new_empty(plan.partials_shape), tuple(map(torch.empty_like, weights))
        inputs = Layers(
            project_in=saved.pooled,
            near=saved.features,
            far=saved.near,
            reduce_near=saved.near,
            reduce_far=saved.far,
            select=saved.summary,
            expand=saved.blended,
            project_out=saved.gated,
        )
        plan.weights(Layers(*map(backwards.Operands, inputs, at, plan.starts, plan.first_jobs)), partials)
    plan.input(grad, saved.winners, at.project_in, layers.project_in.weight, grad_input, partials, grads)
    return [grad_input, *(grads or [None] * len(tensors))]
