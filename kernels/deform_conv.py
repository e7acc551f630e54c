"""Deformable convolution: the buffers and launches. Nothing here waits for the device, so a CUDA graph can hold it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.determinism import must_be_repeatable
from steelblocks.layout import empty_map, memory_format
from steelblocks.ops.window import is_depthwise

from .deform_conv_cells import drain_cells, link_taps
from .deform_conv_dense import dense_backward, dense_forward, dense_weight_gradient
from .deform_conv_depthwise import depthwise_backward, depthwise_forward
from .deform_conv_plan import Sizes, dense_tile, depthwise_tile, describe, runs, tap_sets
from .deform_conv_sampling import Layer, Tile
from .dot import matmul_precision
from .launch import block_size, cdiv, needs_int64
from .statistics import sum_parts
from .tiles import View, view_of


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _view(x: Tensor | None) -> View | None:
    return None if x is None else view_of(x)


def _packed(input: Tensor, weight: Tensor) -> Tensor:
    if is_depthwise(input, weight):
        return weight.permute(1, 2, 3, 0).contiguous()
    return _channels_last(weight.to(input.dtype, memory_format=torch.channels_last))


def _options(tile: Tile) -> dict[str, int]:
    """For the dense kernels. Pipelined copies would bypass the L1 cache, which serves the shared corners."""
    return {"num_stages": 1, "num_warps": 8 if tile.outputs > 128 else 4}


def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: Any
) -> list[Tensor]:
    images, outputs, (height, width) = input.shape[0], weight.shape[0], offset.shape[2:]
    result = empty_map(input, images, outputs, height, width)
    layer, sizes = describe(input, offset, weight, others=(mask, result), **window)
    inputs = (
        _channels_last(input),
        view_of(offset),
        _view(mask),
        _packed(input, weight),
        bias if bias is None else bias.contiguous(),
    )
    if is_depthwise(input, weight):
        tile = depthwise_tile(layer, 64)
        programs = cdiv(sizes[4], tile.pixels) * tile.blocks
        depthwise_forward[(programs,)](*inputs, view_of(result), sizes, layer, tile, num_stages=1)
        return [result]
    tile = dense_tile(layer, input.dtype, 64, 256)
    programs = cdiv(sizes[4], tile.pixels) * layer.channels // layer.weight_span * cdiv(layer.output_span, tile.outputs)
    sets = tap_sets(layer, programs, input.device)
    if sets > 1:
        partials = input.new_empty((sets, images, height, width, outputs), dtype=torch.float32)
        result = partials.flatten(0, 1).permute(0, 3, 1, 2)
    dense_forward[programs, sets](
        *inputs, view_of(result), sizes, images, layer, tile, layer.taps // sets, matmul_precision(), **_options(tile)
    )
    return [result if sets == 1 else sum_parts(partials, input.dtype).permute(0, 3, 1, 2)]


def _fixed_point_scale(grad: Tensor, weight: Tensor, mask: Tensor | None, terms: int) -> Tensor:
    """A power of two that keeps a sum of `terms` products within int64; zero or NaN if a factor is not finite."""
    largest = [torch.linalg.vector_norm(x, torch.inf).double() for x in (grad, weight, mask) if x is not None]
    exponent = (61 - (torch.stack(largest).prod() * terms).log2()).floor()
    return exponent.clamp(max=120).exp2().float()


def _sum_by_cells(inputs: Sequence[Any], grad_input: Tensor, sizes: Sizes, layer: Layer) -> None:
    _, offset, mask, weight, grad = inputs
    groups, cells = layer.channels // layer.offset_span, grad_input.shape[0] * (sizes[0] + 1) * (sizes[1] + 1)
    heads = grad_input.new_zeros(cells * groups, dtype=torch.int32)
    records = grad_input.new_empty(sizes[4] * groups * layer.taps, 4)
    link_taps[(cdiv(len(records), 128),)](offset, mask, heads, records, sizes, layer, 128)
    channels = block_size(layer.offset_span, 16, 128)
    programs = cdiv(cells, 256 // channels) * groups * cdiv(layer.offset_span, channels)
    drain_cells[(programs,)](
        grad, weight, heads, records, grad_input, sizes, cells, layer, 256 // channels, channels, num_warps=1
    )


def _depthwise_gradients(
    inputs: Sequence[Any], grads: list[Any], scale: Tensor | None, needs_weight: bool, sizes: Sizes, layer: Layer
) -> Tensor | None:
    """Fills the gradients of the input, the offset and the mask, and gives the weight's."""
    input, (grad_input, *tap_grads) = inputs[0], grads
    crowded = sizes[2] * sizes[3] * layer.taps >= 4 * sizes[0] * sizes[1]
    if grad_input is not None and scale is None and crowded and layer.offset_span >= 16 and not layer.wide:
        _sum_by_cells(inputs, grad_input, sizes, layer)
        grad_input = None
    if not needs_weight and all(g is None for g in (grad_input, *tap_grads)):
        return None
    tile, images = depthwise_tile(layer, 256 if input.element_size() == 2 else 128), input.shape[0]
    chunked = tap_grads
    if tile.chunks > 1:
        shapes = [None if g is None else (tile.chunks * images, *g.shape[1:]) for g in tap_grads]
        chunked = [shape and input.new_empty(shape, dtype=torch.float32) for shape in shapes]
        layer = layer._replace(wide=layer.wide or needs_int64(*chunked))
    programs = layer.taps * tile.blocks
    parts, run = runs(cdiv(sizes[4], tile.pixels), programs, 24, input.device)
    partials = input.new_empty((parts, layer.channels, layer.taps), dtype=torch.float32) if needs_weight else None
    depthwise_backward[(parts * programs,)](
        *inputs, grad_input, scale, *map(_view, chunked), partials, sizes, images, run, layer, tile
    )
    for g, pieces in zip(tap_grads, chunked, strict=True):
        if g is not pieces:
            g.copy_(sum_parts(pieces.view(tile.chunks, *g.shape)))
    return None if partials is None else sum_parts(partials).view(layer.channels, 1, -1, layer.columns)


def _dense_gradients(
    inputs: Sequence[Any], grads: list[Any], scale: Tensor | None, needs_weight: bool, sizes: Sizes, layer: Layer
) -> Tensor | None:
    """Fills the gradients of the input, the offset and the mask, and gives the weight's."""
    input, offset, mask, _, grad = inputs
    groups, precision = layer.channels // layer.weight_span, matmul_precision()
    if any(g is not None for g in grads):
        tile = dense_tile(layer, input.dtype, 32, 128)
        owners = groups * (tile.blocks // tile.chunks) // (layer.offset_span // layer.segment)
        dense_backward[(cdiv(sizes[4], tile.pixels) * owners * layer.taps,)](
            *inputs, grads[0], scale, *map(_view, grads[1:]), sizes, layer, tile, precision, **_options(tile)
        )
    if not needs_weight:
        return None
    tile = dense_tile(layer, input.dtype, 64, 256)
    programs = layer.taps * tile.blocks * groups * cdiv(layer.output_span, tile.outputs)
    parts, run = runs(cdiv(sizes[4], tile.pixels), programs, 8, input.device)
    shape = parts, layer.outputs, layer.taps // layer.columns, layer.columns, layer.weight_span
    partials = input.new_empty(shape, dtype=torch.float32)
    dense_weight_gradient[(parts * programs,)](
        input, offset, mask, grad, partials, sizes, run, layer, tile, precision, **_options(tile)
    )
    return sum_parts(partials).permute(0, 3, 1, 2)


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    **window: Any,
) -> list[Tensor | None]:
    layer, sizes = describe(input, offset, weight, others=(mask, grad), **window)
    grad, grad_input, scale = _channels_last(grad), None, None
    if needs[0]:
        if must_be_repeatable("deform_conv2d's input gradient"):
            outputs = 1 if is_depthwise(input, weight) else layer.output_span
            scale = _fixed_point_scale(grad, weight, mask, sizes[2] * sizes[3] * layer.taps * outputs)
        shape = input.shape[0], sizes[0], sizes[1], layer.channels
        grad_input = input.new_zeros(shape, dtype=torch.float32 if scale is None else torch.int64).permute(0, 3, 1, 2)
    grad_offset = empty_map(offset, *offset.shape) if needs[1] else None
    grad_mask = empty_map(mask, *mask.shape) if mask is not None and needs[4] else None
    inputs = _channels_last(input), view_of(offset), _view(mask), _packed(input, weight), grad
    gradients = _depthwise_gradients if is_depthwise(input, weight) else _dense_gradients
    grad_weight = gradients(inputs, [grad_input, grad_offset, grad_mask], scale, needs[2], sizes, layer)
    if grad_input is not None:
        grad_input = grad_input if scale is None else grad_input / scale
        grad_input = grad_input.to(input.dtype, memory_format=memory_format(input))
    grad_bias = grad.sum((0, 2, 3), dtype=torch.float32) if needs[3] else None
    return [grad_input, grad_offset, grad_weight, grad_bias, grad_mask]
