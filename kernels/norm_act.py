"""activation(Σ BatchNorm(branch)) + skip, in two launches each way.

Forward reads the branches once for their moments, if it needs them, and once for the result. Backward reads them once
for the sums that BatchNorm's gradient needs, and once for the maps' gradients. It recomputes the activation's input,
so nothing is saved but the branches themselves.

A detector makes these calls a hundred times a step, so all that follows from the tensors' kinds is worked out once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATION_CODES
from steelblocks.ops.norm_act import branches_of
from steelblocks.ops.track import Running

from .batch_norm import Norm, require_channels
from .launch import Launch, planned, processors
from .norm_act_passes import Grads, norm_act_backward, norm_act_forward, norm_act_moments, norm_act_sums
from .shapes import require_shape
from .tiles import View, has_even_rows, tile_maps

_new: Any = tuple.__new__  # makes a named tuple in a third of its constructor's time
_UNTRACKED = (None,) * 4


def _readable(x: Any) -> Any:
    return x if x is None or (has_even_rows(x) if x.dim() == 4 else x.is_contiguous()) else x.contiguous()


def _dense(*shape: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The arguments of `new_empty_strided`, which is the quickest way to allocate."""
    return shape, torch.empty(shape, device="meta").stride()


class _Plan:
    """What both passes work out. `strides` has those of a view of each of `maps`, once they need no copy."""

    def __init__(self, tensors: Sequence[Any], maps: Sequence[Any], values_per_thread: int) -> None:
        self.needs_copies = any(_readable(x) is not x for x in (*tensors, *maps))
        self.branches, self.channels = len(tensors) // 5, tensors[0].shape[1]
        self.uses_batch = any(branch.mean is None for branch in branches_of(tensors))
        # Few, large programs keep the rows of partial results few. Several branches need more registers than they have.
        self.warps = 16 if self.branches == 1 else 8
        self.tiling, views = tile_maps(maps, 32 * self.warps * values_per_thread, widest=32)
        self.strides: list[Any] = [view and view[1:] for view in views]
        self.programs = processors(tensors[0].device) * 16 // self.warps  # a multiprocessor holds 16 such warps
        self.rows = self.tiling.parts(self.programs)
        self.grid = (self.rows * self.tiling.tile.channel_blocks,)


class _Forward(_Plan):
    def __init__(self, tensors: Sequence[Any], tracked: Sequence[Any], activation: str) -> None:
        require_shape("each branch's map, and the skip,", tensors[0].shape, *tensors[::5])
        require_channels(tensors[0].shape[1], *[branch[1:] for branch in branches_of(tensors)], *tracked)
        result = empty_map(tensors[0], *tensors[0].shape)
        super().__init__(tensors, (result, tensors[-1], *tensors[:-1:5]), 16)
        self.result, self.statistics = (result.shape, result.stride()), _dense(self.branches, 2, self.channels)
        self.moments = _dense(self.branches, self.rows, 3, self.channels)
        sizes, kind = self.tiling.sizes, ACTIVATION_CODES[activation]
        grid = (self.tiling.parts(2 * self.programs) * self.tiling.tile.channel_blocks,)
        self.find_moments = Launch(norm_act_moments, (*self.grid, self.branches), *sizes, num_warps=self.warps)
        self.find_result = Launch(norm_act_forward, grid, self.rows, *sizes, kind, num_warps=self.warps)


class _Backward(_Plan):
    def __init__(self, grad_output: Tensor, needs: Sequence[bool], tensors: Sequence[Any], activation: str) -> None:
        maps, needed = tensors[:-1:5], branches_of(needs)
        grad_input = empty_map(maps[0], *maps[0].shape)
        super().__init__(tensors, (grad_input, grad_output, *maps), 16 if len(maps) == 1 else 8)
        self.grad_input = grad_input.shape, grad_input.stride()
        self.partials = _dense(self.rows, 1 + self.branches, self.channels)
        self.needs_sums = self.uses_batch or any(branch.weight or branch.bias for branch in needed)
        sizes, kind = self.tiling.sizes, ACTIVATION_CODES[activation]
        grid = self.grid if any(branch.input for branch in needed) else (self.tiling.tile.channel_blocks,)
        per_value = self.channels / grad_input.numel()
        self.find_sums = Launch(norm_act_sums, self.grid, *sizes, kind, num_warps=self.warps)
        self.find_grads = Launch(norm_act_backward, grid, self.rows, per_value, *sizes, kind, num_warps=self.warps)


def forward(
    *tensors: Any, eps: Sequence[float], activation: str, running: Sequence[Running | None] = ()
) -> list[Tensor]:
    first, skip, described = tensors[0], tensors[-1], tensors
    tracked = [buffers[:4] if buffers else _UNTRACKED for buffers in running] or [_UNTRACKED] * len(eps)
    for buffers in tracked:
        described += buffers[:3]
    plan = planned(_Forward, described, (first.shape, first.device, activation), tensors, tracked, activation)
    if plan.needs_copies:
        return forward(*map(_readable, tensors), eps=eps, activation=activation, running=running)
    result_strides, skip_strides, *strides = plan.strides
    maps: Any = ()
    norms: Any = ()
    for index, value in enumerate(eps):
        maps += (_new(View, (tensors[5 * index], *strides[index])),)
        norms += (_new(Norm, (*tensors[5 * index + 1 : 5 * index + 5], float(value), *tracked[index])),)
    result = first.new_empty_strided(*plan.result)
    moments = statistics = first.new_empty_strided(*plan.statistics, dtype=torch.float32)
    if plan.uses_batch:
        moments = statistics.new_empty_strided(*plan.moments)
        plan.find_moments(maps, moments)
    skip = skip_strides and _new(View, (skip, *skip_strides))
    plan.find_result(_new(View, (result, *result_strides)), skip, maps, norms, moments, statistics)
    return [result, statistics]


def backward(
    grad_output: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    *tensors: Any,
    eps: Sequence[float],
    activation: str,
) -> list[Tensor | None]:
    first, statistics = tensors[0], extras[0]
    settings = first.shape, first.device, activation, *needs
    plan = planned(_Backward, (grad_output, statistics, *tensors), settings, grad_output, needs, tensors, activation)
    if plan.needs_copies:
        return backward(_readable(grad_output), extras, needs, *map(_readable, tensors), eps=eps, activation=activation)
    grad_strides, output_strides, *strides = plan.strides
    maps: Any = ()
    norms: Any = ()
    grads: Any = ()
    results: list[Tensor | None] = []
    for index, value in enumerate(eps):
        input, weight, bias, mean, variance = tensors[5 * index : 5 * index + 5]
        needs_input, needs_weight, needs_bias = needs[5 * index : 5 * index + 3]
        grad_input = input.new_empty_strided(*plan.grad_input) if needs_input else None
        grad_weight = torch.empty_like(weight) if needs_weight else None
        grad_bias = torch.empty_like(bias) if needs_bias else None
        maps += (_new(View, (input, *strides[index])),)
        norms += (_new(Norm, (weight, bias, mean, variance, float(value), *_UNTRACKED)),)
        target = _new(View, (grad_input, *grad_strides)) if needs_input else None
        grads += (_new(Grads, (target, grad_weight, grad_bias)),)
        results += grad_input, grad_weight, grad_bias, None, None
    grad_view, partials = _new(View, (grad_output, *output_strides)), None
    if plan.needs_sums:
        partials = statistics.new_empty_strided(*plan.partials)
        plan.find_sums(grad_view, maps, norms, statistics, partials)
    plan.find_grads(grad_view, maps, norms, statistics, partials, grads)
    results.append(grad_output)
    return results
