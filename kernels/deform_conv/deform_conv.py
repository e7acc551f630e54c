"""Deformable convolution: the buffers and launches. Nothing here waits for the device, so a CUDA graph can hold it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelblocks.determinism import must_be_repeatable
from steelblocks.layout import empty_map, memory_format
from steelblocks.ops.window import is_depthwise

from ..dot import matmul_precision
from ..launch import block_size, cdiv, needs_int64
from ..statistics import sum_parts
from ..tiles import View, view_of
from .cells import drain_cells, link_taps
from .dense import dense_backward, dense_forward, dense_weight_gradient
from .depthwise import depthwise_backward, depthwise_forward
from .partials import sum_batches
from .plan import dense_tile, depthwise_tile, describe, runs, tap_sets
from .sampling import Layer, Sizes, Tile


class _Operands(NamedTuple):
    """The first arguments of a backward kernel."""

    input: Tensor
    offset: View
    mask: View | None
    weight: Tensor
    grad_output: Tensor


class _Gradients(NamedTuple):
    """The buffers to fill; None where a gradient is not needed."""

    input: Tensor | None
    offset: Tensor | None
    mask: Tensor | None


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _view(x: Tensor | None) -> View | None:
    return None if x is None else view_of(x)


def _packed(input: Tensor, weight: Tensor) -> Tensor:
    if is_depthwise(input, weight):
        return weight.permute(1, 2, 3, 0).contiguous()
    return _channels_last(weight.to(input.dtype, memory_format=torch.channels_last))


def _dense_options(layer: Layer, tile: Tile) -> dict[str, Any]:
    """Pipelined copies would bypass the L1 cache, which serves the shared corners."""
    warps = 8 if tile.outputs > 128 else 4
    return {"LAYER": layer, "TILE": tile, "PRECISION": matmul_precision(), "num_stages": 1, "num_warps": warps}


def _tiles(images: int, sizes: Sizes, tile: Tile) -> int:
    return cdiv(images * sizes.out_pixels, tile.pixels)


def _samples(sizes: Sizes, layer: Layer) -> int:
    """How often one channel of one image is sampled."""
    return sizes.out_pixels * layer.taps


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
        tile = depthwise_tile(layer, widest=64)
        programs = _tiles(images, sizes, tile) * tile.blocks
        depthwise_forward[(programs,)](*inputs, view_of(result), sizes, images, LAYER=layer, TILE=tile, num_stages=1)
        return [result]
    tile = dense_tile(layer, input.dtype, pixels=64, outputs=256)
    output_blocks = layer.channels // layer.group_channels * cdiv(layer.group_outputs, tile.outputs)
    programs = _tiles(images, sizes, tile) * output_blocks
    sets = tap_sets(layer, programs, input.device)
    if sets > 1:
        partials = input.new_empty((sets, images, height, width, outputs), dtype=torch.float32)
        result = partials.flatten(0, 1).permute(0, 3, 1, 2)
    dense_forward[programs, sets](
        *inputs, view_of(result), sizes, images=images, TAPS=layer.taps // sets, **_dense_options(layer, tile)
    )
    return [result if sets == 1 else sum_batches(partials, input.dtype).permute(0, 3, 1, 2)]


def _fixed_point_scale(grad_output: Tensor, weight: Tensor, mask: Tensor | None, terms: int) -> Tensor:
    """A power of two that keeps a sum of `terms` products within int64; zero or NaN if a factor is not finite."""
    largest = [torch.linalg.vector_norm(x, torch.inf).double() for x in (grad_output, weight, mask) if x is not None]
    exponent = (61 - (torch.stack(largest).prod() * terms).log2()).floor()
    return exponent.clamp(max=120).exp2().float()


def _suits_cells(sizes: Sizes, layer: Layer) -> bool:
    crowded = _samples(sizes, layer) >= 4 * sizes.height * sizes.width
    return crowded and layer.offset_channels >= 16 and not layer.int64


def _sum_by_cells(inputs: _Operands, grad_input: Tensor, sizes: Sizes, layer: Layer) -> None:
    _, offset, mask, weight, grad_output = inputs
    images, groups = len(grad_input), layer.channels // layer.offset_channels
    cells = images * (sizes.height + 1) * (sizes.width + 1)
    heads = grad_input.new_zeros(cells * groups, dtype=torch.int32)
    records = grad_input.new_empty(images * groups * _samples(sizes, layer), 4)
    link_taps[(cdiv(len(records), 128),)](offset, mask, heads, records, sizes, images, LAYER=layer, BLOCK=128)
    channels = block_size(layer.offset_channels, 16, 128)
    tile_cells = 256 // channels
    drain_cells[(cdiv(cells, tile_cells) * groups * cdiv(layer.offset_channels, channels),)](
        grad_output,
        weight,
        heads,
        records,
        grad_input,
        sizes,
        cells=cells,
        LAYER=layer,
        CELLS=tile_cells,
        CHANNELS=channels,
        num_warps=1,
    )


def _depthwise_gradients(
    inputs: _Operands, grads: _Gradients, scale: Tensor | None, needs_weight: bool, sizes: Sizes, layer: Layer
) -> Tensor | None:
    """Fills the gradients of the input, the offset and the mask, and gives the weight's."""
    input, grad_input, tap_grads = inputs.input, grads.input, (grads.offset, grads.mask)
    if not needs_weight and all(g is None for g in (grad_input, *tap_grads)):
        return None
    tile, images = depthwise_tile(layer, widest=256 if input.element_size() == 2 else 128), input.shape[0]
    chunked: Sequence[Any] = tap_grads
    if tile.chunks > 1:
        shapes = [None if g is None else (tile.chunks * images, *g.shape[1:]) for g in tap_grads]
        chunked = [shape and input.new_empty(shape, dtype=torch.float32) for shape in shapes]
        layer = layer._replace(int64=layer.int64 or needs_int64(*chunked))
    programs = layer.taps * tile.blocks
    parts, run = runs(_tiles(images, sizes, tile), programs, input.device, per_processor=24)
    partials = input.new_empty((parts, layer.channels, layer.taps), dtype=torch.float32) if needs_weight else None
    depthwise_backward[(parts * programs,)](
        *inputs, grad_input, scale, *map(_view, chunked), partials, sizes, images, run, LAYER=layer, TILE=tile
    )
    for g, pieces in zip(tap_grads, chunked, strict=True):
        if g is not None and g is not pieces:
            g.copy_(sum_batches(pieces.view(tile.chunks, *g.shape), g.dtype))
    return None if partials is None else sum_parts(partials).view(layer.channels, 1, -1, layer.kernel_width)


def _dense_gradients(
    inputs: _Operands, grads: _Gradients, scale: Tensor | None, needs_weight: bool, sizes: Sizes, layer: Layer
) -> Tensor | None:
    """Fills the gradients of the input, the offset and the mask, and gives the weight's."""
    input, offset, mask, _, grad_output = inputs
    images, groups = len(input), layer.channels // layer.group_channels
    if any(g is not None for g in grads):
        tile = dense_tile(layer, input.dtype, pixels=32, outputs=128)
        owners = groups * (tile.blocks // tile.chunks) // (layer.offset_channels // layer.segment)
        tap_grads = _view(grads.offset), _view(grads.mask)
        dense_backward[(_tiles(images, sizes, tile) * owners * layer.taps,)](
            *inputs, grads.input, scale, *tap_grads, sizes, images, **_dense_options(layer, tile)
        )
    if not needs_weight:
        return None
    tile = dense_tile(layer, input.dtype, pixels=64, outputs=256)
    programs = layer.taps * tile.blocks * groups * cdiv(layer.group_outputs, tile.outputs)
    parts, run = runs(_tiles(images, sizes, tile), programs, input.device, per_processor=8)
    shape = parts, layer.outputs, layer.taps // layer.kernel_width, layer.kernel_width, layer.group_channels
    partials = input.new_empty(shape, dtype=torch.float32)
    dense_weight_gradient[(parts * programs,)](
        input, offset, mask, grad_output, partials, sizes, images, run=run, **_dense_options(layer, tile)
    )
    return sum_parts(partials).permute(0, 3, 1, 2)


def backward(
    grad_output: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    **window: Any,
) -> list[Tensor | None]:
    layer, sizes = describe(input, offset, weight, others=(mask, grad_output), **window)
    needs_input, needs_offset, needs_weight, needs_bias, needs_mask = needs
    grad_output, grad_input, scale = _channels_last(grad_output), None, None
    if needs_input:
        if must_be_repeatable("deform_conv2d's input gradient"):
            outputs = 1 if is_depthwise(input, weight) else layer.group_outputs
            scale = _fixed_point_scale(grad_output, weight, mask, terms=_samples(sizes, layer) * outputs)
        shape = input.shape[0], sizes.height, sizes.width, layer.channels
        grad_input = input.new_zeros(shape, dtype=torch.float32 if scale is None else torch.int64).permute(0, 3, 1, 2)
    inputs = _Operands(_channels_last(input), view_of(offset), _view(mask), _packed(input, weight), grad_output)
    unfilled = grad_input
    if grad_input is not None and scale is None and is_depthwise(input, weight) and _suits_cells(sizes, layer):
        _sum_by_cells(inputs, grad_input, sizes, layer)  # first, so that the other gradients reuse its chains' memory
        unfilled = None
    grad_offset = empty_map(offset, *offset.shape) if needs_offset else None
    grad_mask = empty_map(mask, *mask.shape) if mask is not None and needs_mask else None
    gradients = _depthwise_gradients if is_depthwise(input, weight) else _dense_gradients
    grad_weight = gradients(inputs, _Gradients(unfilled, grad_offset, grad_mask), scale, needs_weight, sizes, layer)
    if grad_input is not None:
        grad_input = grad_input if scale is None else grad_input / scale
        grad_input = grad_input.to(input.dtype, memory_format=memory_format(input))
    grad_bias = grad_output.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None
    return [grad_input, grad_offset, grad_weight, grad_bias, grad_mask]
