"""The dense and grouped cases as implicit matrix products: samples go from registers straight to the tensor cores.

The weight is outputs × taps × a group's channels, in the input's dtype.
"""

import triton
import triton.language as tl

from ..dot import dot
from ..launch import kernel
from .sampling import (
    Derivatives,
    address,
    bilinear_weights,
    channels_at,
    corners_of,
    derivatives_of,
    first_of,
    gather,
    in_batch,
    modulation_of,
    pixels_in,
    pixels_of,
    position_of,
    sample,
    scatter,
    site_of,
    store_tap_gradients,
    sum_tap_gradients,
    widen,
)


@triton.jit
def _outputs_of(weight_group, block, LAYER: tl.constexpr, TILE: tl.constexpr):
    within = block * TILE.outputs + tl.arange(0, TILE.outputs)
    return widen(weight_group * LAYER.group_outputs + within, LAYER), within < LAYER.group_outputs


@triton.jit
def _filters_of(output, tap, first, chunk, LAYER: tl.constexpr, TILE: tl.constexpr):
    """Offsets into the weight for outputs × the channels of `channels_at`, flattened, and which channels exist."""
    index = tl.arange(0, TILE.segments * TILE.channels)
    start = first - first // LAYER.group_channels * LAYER.group_channels  # Triton loses the alignment of a remainder
    if TILE.segments == 1 or TILE.channels == LAYER.segment:  # one run, which Triton can read in vectors
        within = chunk * TILE.channels + index
        channel, valid = start + within, within < TILE.segments * LAYER.segment
    else:
        within = index % TILE.channels
        channel = start + index // TILE.channels * LAYER.segment + within
        valid = within < LAYER.segment
    valid &= channel < LAYER.group_channels
    return (output[:, None] * LAYER.taps + tap) * LAYER.group_channels + channel[None, :], valid[None, :]


@triton.jit
def _flat(samples, TILE: tl.constexpr):
    return tl.reshape(samples, TILE.pixels, TILE.segments * TILE.channels)


@triton.jit
def _load_grad_output(grad_output, pixel, output, output_valid, pixels, LAYER: tl.constexpr):
    return tl.load(
        grad_output + (pixel[:, None] * LAYER.outputs + output[None, :]),
        (pixel < pixels)[:, None] & output_valid[None, :],
        0.0,
    )


@kernel
def dense_forward(
    input,
    offset,
    mask,
    weight,
    bias,
    result,
    sizes,
    images: tl.int32,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program takes a tile of pixels × outputs through `TAPS` taps and every channel of their weight group.

    Axis 1 of the grid counts such sets of taps, and `result` holds one batch for each.
    """
    output_blocks: tl.constexpr = (LAYER.group_outputs + TILE.outputs - 1) // TILE.outputs
    groups: tl.constexpr = LAYER.channels // LAYER.group_channels
    weight_group = tl.program_id(0) // output_blocks % groups
    output, output_valid = _outputs_of(weight_group, tl.program_id(0) % output_blocks, LAYER, TILE)
    pixels = pixels_in(images, sizes, LAYER)
    pixel = pixels_of(tl.program_id(0) // output_blocks // groups, LAYER, TILE)
    site = site_of(pixel[:, None, None], pixels, sizes)
    total = tl.zeros((pixel[:, None] + output[None, :]).shape, tl.float32)
    for step in range(TILE.blocks * TAPS):  # taps innermost: they share cache lines
        first, chunk = first_of(weight_group, step // TAPS, LAYER, TILE)
        tap = tl.program_id(1) * TAPS + step % TAPS
        samples = sample(input, offset, mask, site, channels_at(first, chunk, LAYER, TILE), tap, sizes, LAYER)
        offsets, channel_valid = _filters_of(output, tap, first, chunk, LAYER, TILE)
        filters = tl.load(weight + offsets, output_valid[:, None] & channel_valid, 0.0)
        total = dot(_flat(samples, TILE), tl.trans(filters), total, input.dtype.element_ty, PRECISION)
    if bias is not None:
        total += tl.load(bias + output, output_valid & (tl.program_id(1) == 0), 0.0).to(tl.float32)[None, :]
    site = site_of(pixel[:, None], pixels, sizes)
    pointers = address(result, in_batch(site, tl.program_id(1), images), output[None, :])
    tl.store(pointers, total, site.valid & output_valid[None, :])


@kernel
def dense_backward(
    input,
    offset,
    mask,
    weight,
    grad_output,
    grad_input,
    scale,
    grad_offset,
    grad_mask,
    sizes,
    images: tl.int32,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """All gradients but the weight's. A program has a tile of pixels, one tap, and the whole of some offset groups."""
    segments: tl.constexpr = LAYER.offset_channels // LAYER.segment
    owners: tl.constexpr = LAYER.channels // LAYER.group_channels * (TILE.blocks // TILE.chunks) // segments
    tap, owner = tl.program_id(0) % LAYER.taps, tl.program_id(0) // LAYER.taps % owners
    pixel = pixels_of(tl.program_id(0) // LAYER.taps // owners, LAYER, TILE)
    pixels = pixels_in(images, sizes, LAYER)
    site = site_of(pixel[:, None, None], pixels, sizes)
    index = owner * segments * TILE.chunks
    start, _ = first_of(index // TILE.blocks, index % TILE.blocks, LAYER, TILE)
    block = channels_at(start, 0, LAYER, TILE)
    at = position_of(offset, site, block.group, block.group_valid, tap, sizes, LAYER)
    modulation = modulation_of(mask, site, block.group, block.group_valid, tap, LAYER)
    grad_modulation = tl.zeros(at.top.shape, tl.float32)
    grad_y, grad_x = grad_modulation, grad_modulation
    for step in range(segments * TILE.chunks):
        first, chunk = start + step // TILE.chunks * LAYER.segment, step % TILE.chunks
        piece = channels_at(first, chunk, LAYER, TILE)
        corners = corners_of(site.image, at.top, at.left, piece.channel, site.valid & piece.valid, sizes, LAYER)
        product = _flat(tl.zeros(corners.offsets[0].shape, tl.float32), TILE)
        for outputs in range((LAYER.group_outputs + TILE.outputs - 1) // TILE.outputs):
            output, output_valid = _outputs_of(first // LAYER.group_channels, outputs, LAYER, TILE)
            offsets, channel_valid = _filters_of(output, tap, first, chunk, LAYER, TILE)
            filters = tl.load(weight + offsets, output_valid[:, None] & channel_valid, 0.0)
            grad_output_tile = _load_grad_output(grad_output, pixel, output, output_valid, pixels, LAYER)
            product = dot(grad_output_tile, filters, product, input.dtype.element_ty, PRECISION)
        grad_sample = tl.reshape(product, corners.offsets[0].shape)
        sums = sum_tap_gradients(grad_sample, derivatives_of(gather(input, corners), at))
        grad_modulation, grad_y, grad_x = grad_modulation + sums.modulation, grad_y + sums.y, grad_x + sums.x
        if grad_input is not None:
            scatter(grad_input, scale, corners, bilinear_weights(at.down, at.right, modulation), grad_sample)
    totals = Derivatives(grad_modulation, grad_y, grad_x)
    store_tap_gradients(grad_offset, grad_mask, site, block, tap, modulation, totals, LAYER)


@kernel
def dense_weight_gradient(
    input,
    offset,
    mask,
    grad_output,
    partials,
    sizes,
    images: tl.int32,
    run: tl.int32,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program takes one tap's outputs × channels through a run of tiles, and writes one part of `partials`."""
    output_blocks: tl.constexpr = (LAYER.group_outputs + TILE.outputs - 1) // TILE.outputs
    groups: tl.constexpr = LAYER.channels // LAYER.group_channels
    tap, rest = tl.program_id(0) % LAYER.taps, tl.program_id(0) // LAYER.taps
    index, outputs, rest = rest % TILE.blocks, rest // TILE.blocks % output_blocks, rest // TILE.blocks // output_blocks
    weight_group, part = rest % groups, rest // groups
    first, chunk = first_of(weight_group, index, LAYER, TILE)
    block = channels_at(first, chunk, LAYER, TILE)
    output, output_valid = _outputs_of(weight_group, outputs, LAYER, TILE)
    offsets, channel_valid = _filters_of(output, tap, first, chunk, LAYER, TILE)
    total = tl.zeros(offsets.shape, tl.float32)
    pixels = pixels_in(images, sizes, LAYER)
    tile, end = part * run, tl.minimum((part + 1) * run, tl.cdiv(pixels, TILE.pixels))
    while tile < end:
        pixel = pixels_of(tile, LAYER, TILE)
        samples = sample(input, offset, mask, site_of(pixel[:, None, None], pixels, sizes), block, tap, sizes, LAYER)
        grad_output_tile = _load_grad_output(grad_output, pixel, output, output_valid, pixels, LAYER)
        total = dot(tl.trans(grad_output_tile), _flat(samples, TILE), total, input.dtype.element_ty, PRECISION)
        tile += 1
    partials += part.to(tl.int64) * LAYER.outputs * LAYER.taps * LAYER.group_channels
    tl.store(partials + offsets, total, output_valid[:, None] & channel_valid)
