"""The depthwise case, with no buffer of samples.

Forward, a program takes a tile of pixels and channels through all the taps. Backward, it takes one tap and one block of
channels through a run of tiles, so that the weight's gradient stays in registers until the end.
"""

import triton.language as tl

from ..launch import kernel
from .sampling import (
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
)


@kernel
def depthwise_forward(
    input, offset, mask, weight, bias, result, sizes, images: tl.int32, LAYER: tl.constexpr, TILE: tl.constexpr
):
    """`weight` is taps × channels."""
    pixels = pixels_in(images, sizes, LAYER)
    site = site_of(pixels_of(tl.program_id(0) // TILE.blocks, LAYER, TILE)[:, None, None], pixels, sizes)
    first, chunk = first_of(0, tl.program_id(0) % TILE.blocks, LAYER, TILE)
    block = channels_at(first, chunk, LAYER, TILE)
    valid = site.valid & block.valid
    total = tl.zeros(valid.shape, tl.float32)
    weight += block.channel
    for tap in range(LAYER.taps):
        samples = sample(input, offset, mask, site, block, tap, sizes, LAYER)
        total += samples * tl.load(weight, block.valid, 0.0).to(tl.float32)
        weight += LAYER.channels
    if bias is not None:
        total += tl.load(bias + block.channel, block.valid, 0.0).to(tl.float32)
    tl.store(address(result, site, block.channel), total, valid)


@kernel
def depthwise_backward(
    input,
    offset,
    mask,
    weight,
    grad_output,
    grad_input,
    scale,
    grad_offset,
    grad_mask,
    grad_weight,
    sizes,
    images: tl.int32,
    run: tl.int32,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
):
    """`grad_weight` is parts × channels × taps. The offset's and the mask's hold one batch for each chunk."""
    tap = tl.program_id(0) % LAYER.taps
    index, part = tl.program_id(0) // LAYER.taps % TILE.blocks, tl.program_id(0) // LAYER.taps // TILE.blocks
    first, chunk = first_of(0, index, LAYER, TILE)
    block = channels_at(first, chunk, LAYER, TILE)
    channel = block.channel
    tap_weight = tl.load(weight + (channel + tap.to(channel.dtype) * LAYER.channels), block.valid, 0.0).to(tl.float32)
    total = tl.zeros((pixels_of(part, LAYER, TILE)[:, None, None] + channel).shape, tl.float32)
    pixels = pixels_in(images, sizes, LAYER)
    tile, end = part * run, tl.minimum((part + 1) * run, tl.cdiv(pixels, TILE.pixels))
    while tile < end:
        pixel = pixels_of(tile, LAYER, TILE)[:, None, None]
        site = site_of(pixel, pixels, sizes)
        at = position_of(offset, site, block.group, block.group_valid, tap, sizes, LAYER)
        corners = corners_of(site.image, at.top, at.left, channel, site.valid & block.valid, sizes, LAYER)
        modulation = modulation_of(mask, site, block.group, block.group_valid, tap, LAYER)
        pointers = grad_output + (pixel * LAYER.channels + channel)
        grad_output_tile = tl.load(pointers, site.valid & block.valid, 0.0).to(tl.float32)
        grad_sample = grad_output_tile * tap_weight
        derivatives = derivatives_of(gather(input, corners), at)
        total += grad_output_tile * modulation * derivatives.modulation
        chunk_site = in_batch(site, chunk, images)
        sums = sum_tap_gradients(grad_sample, derivatives)
        store_tap_gradients(grad_offset, grad_mask, chunk_site, block, tap, modulation, sums, LAYER)
        if grad_input is not None:
            scatter(grad_input, scale, corners, bilinear_weights(at.down, at.right, modulation), grad_sample)
        tile += 1
    if grad_weight is not None:
        row = part.to(tl.int64) * LAYER.channels + channel
        tl.store(grad_weight + (row * LAYER.taps + tap), tl.sum(total, 0, keep_dims=True), block.valid)
