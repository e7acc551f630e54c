"""The depthwise case, with no buffer of samples.

Forward, a program takes a tile of pixels and channels through all the taps. Backward, it takes one tap and one block of
channels through a run of tiles, so that the weight's gradient stays in registers until the end.
"""

import triton
import triton.language as tl

from .deform_conv_sampling import (
    address,
    channels_at,
    corners_of,
    factor_of,
    first_of,
    gather,
    in_batch,
    land,
    pixels_of,
    sample,
    scatter,
    site_of,
    slopes_of,
    store_tap_gradients,
    tap_gradients,
    weights_of,
)


@triton.jit
def depthwise_forward(input, offset, mask, weight, bias, result, sizes, LAYER: tl.constexpr, TILE: tl.constexpr):
    """`weight` is taps × channels."""
    site = site_of(pixels_of(tl.program_id(0) // TILE.blocks, LAYER, TILE)[:, None, None], sizes)
    first, chunk = first_of(0, tl.program_id(0) % TILE.blocks, LAYER, TILE)
    block = channels_at(first, chunk, LAYER, TILE)
    live = site[4] & block[3]
    total = tl.zeros(live.shape, tl.float32)
    weight += block[2]
    for tap in range(LAYER.taps):
        samples = sample(input, offset, mask, site, block, tap, sizes, LAYER)
        total += samples * tl.load(weight, block[3], 0.0).to(tl.float32)
        weight += LAYER.channels
    if bias is not None:
        total += tl.load(bias + block[2], block[3], 0.0).to(tl.float32)
    tl.store(address(result, site, block[2]), total, live)


@triton.jit
def depthwise_backward(
    input,
    offset,
    mask,
    weight,
    grad,
    grad_input,
    scale,
    grad_offset,
    grad_mask,
    grad_weight,
    sizes,
    images,
    run,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
):
    """`grad_weight` is parts × channels × taps. The offset's and the mask's hold one batch for each chunk."""
    tap = tl.program_id(0) % LAYER.taps
    index, part = tl.program_id(0) // LAYER.taps % TILE.blocks, tl.program_id(0) // LAYER.taps // TILE.blocks
    first, chunk = first_of(0, index, LAYER, TILE)
    block = channels_at(first, chunk, LAYER, TILE)
    group, exists, channel, real = block
    filter = tl.load(weight + (channel + tap.to(channel.dtype) * LAYER.channels), real, 0.0).to(tl.float32)
    total = tl.zeros((pixels_of(part, LAYER, TILE)[:, None, None] + channel).shape, tl.float32)
    tile, end = part * run, tl.minimum((part + 1) * run, tl.cdiv(sizes[4], TILE.pixels))
    while tile < end:
        pixel = pixels_of(tile, LAYER, TILE)[:, None, None]
        site = site_of(pixel, sizes)
        top, left, down, right = land(offset, site, group, exists, tap, sizes, LAYER)
        offsets, inside = corners_of(site[0], top, left, channel, site[4] & real, sizes, LAYER)
        factor = factor_of(mask, site, group, exists, tap, LAYER)
        incoming = tl.load(grad + (pixel * LAYER.channels + channel), site[4] & real, 0.0).to(tl.float32)
        passed = incoming * filter
        slopes = slopes_of(gather(input, offsets, inside), down, right)
        total += incoming * factor * slopes[0]
        chunk_site = in_batch(site, chunk, images)
        store_tap_gradients(
            grad_offset, grad_mask, chunk_site, block, tap, factor, tap_gradients(passed, slopes), LAYER
        )
        if grad_input is not None:
            scatter(grad_input, scale, offsets, inside, weights_of(down, right, factor), passed)
        tile += 1
    if grad_weight is not None:
        row = part.to(tl.int64) * LAYER.channels + channel
        tl.store(grad_weight + (row * LAYER.taps + tap), tl.sum(total, 0, keep_dims=True), real)
