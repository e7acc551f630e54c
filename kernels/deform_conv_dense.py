"""The dense and grouped cases as implicit matrix products: samples go from registers straight to the tensor cores.

The weight is outputs × taps × a group's channels, in the input's dtype.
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
    widen,
)
from .dot import dot


@triton.jit
def _outputs_of(weight_group, block, LAYER: tl.constexpr, TILE: tl.constexpr):
    within = block * TILE.outputs + tl.arange(0, TILE.outputs)
    return widen(weight_group * LAYER.output_span + within, LAYER), within < LAYER.output_span


@triton.jit
def _filters_of(output, tap, first, chunk, LAYER: tl.constexpr, TILE: tl.constexpr):
    """Offsets into the weight for outputs × the channels of `channels_at`, flattened, and which channels exist."""
    index = tl.arange(0, TILE.segments * TILE.channels)
    start = first - first // LAYER.weight_span * LAYER.weight_span  # Triton loses the alignment of a remainder
    if TILE.segments == 1 or TILE.channels == LAYER.segment:  # one run, which Triton can read in vectors
        within = chunk * TILE.channels + index
        channel, exists = start + within, within < TILE.segments * LAYER.segment
    else:
        within = index % TILE.channels
        channel = start + index // TILE.channels * LAYER.segment + within
        exists = within < LAYER.segment
    exists &= channel < LAYER.weight_span
    return (output[:, None] * LAYER.taps + tap) * LAYER.weight_span + channel[None, :], exists[None, :]


@triton.jit
def _flat(samples, TILE: tl.constexpr):
    return tl.reshape(samples, TILE.pixels, TILE.segments * TILE.channels)


@triton.jit
def _gradient_tile(grad, pixel, output, exists, sizes, LAYER: tl.constexpr):
    return tl.load(
        grad + (pixel[:, None] * LAYER.outputs + output[None, :]), (pixel < sizes[4])[:, None] & exists[None, :], 0.0
    )


@triton.jit
def dense_forward(
    input,
    offset,
    mask,
    weight,
    bias,
    result,
    sizes,
    images,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A program takes a tile of pixels × outputs through `TAPS` taps and every channel of their weight group.

    Axis 1 of the grid counts such sets of taps, and `result` holds one batch for each.
    """
    output_blocks: tl.constexpr = (LAYER.output_span + TILE.outputs - 1) // TILE.outputs
    groups: tl.constexpr = LAYER.channels // LAYER.weight_span
    weight_group = tl.program_id(0) // output_blocks % groups
    output, exists = _outputs_of(weight_group, tl.program_id(0) % output_blocks, LAYER, TILE)
    pixel = pixels_of(tl.program_id(0) // output_blocks // groups, LAYER, TILE)
    site = site_of(pixel[:, None, None], sizes)
    total = tl.zeros((pixel[:, None] + output[None, :]).shape, tl.float32)
    for step in range(TILE.blocks * TAPS):  # taps innermost: they share cache lines
        first, chunk = first_of(weight_group, step // TAPS, LAYER, TILE)
        tap = tl.program_id(1) * TAPS + step % TAPS
        samples = sample(input, offset, mask, site, channels_at(first, chunk, LAYER, TILE), tap, sizes, LAYER)
        offsets, real = _filters_of(output, tap, first, chunk, LAYER, TILE)
        filters = tl.load(weight + offsets, exists[:, None] & real, 0.0)
        total = dot(_flat(samples, TILE), tl.trans(filters), total, input.dtype.element_ty, PRECISION)
    if bias is not None:
        total += tl.load(bias + output, exists & (tl.program_id(1) == 0), 0.0).to(tl.float32)[None, :]
    site = site_of(pixel[:, None], sizes)
    pointers = address(result, in_batch(site, tl.program_id(1), images), output[None, :])
    tl.store(pointers, total, site[4] & exists[None, :])


@triton.jit
def dense_backward(
    input,
    offset,
    mask,
    weight,
    grad,
    grad_input,
    scale,
    grad_offset,
    grad_mask,
    sizes,
    LAYER: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """All gradients but the weight's. A program has a tile of pixels, one tap, and the whole of some offset groups."""
    segments: tl.constexpr = LAYER.offset_span // LAYER.segment
    owners: tl.constexpr = LAYER.channels // LAYER.weight_span * (TILE.blocks // TILE.chunks) // segments
    tap, owner = tl.program_id(0) % LAYER.taps, tl.program_id(0) // LAYER.taps % owners
    pixel = pixels_of(tl.program_id(0) // LAYER.taps // owners, LAYER, TILE)
    site = site_of(pixel[:, None, None], sizes)
    index = owner * segments * TILE.chunks
    start = first_of(index // TILE.blocks, index % TILE.blocks, LAYER, TILE)[0]
    block = channels_at(start, 0, LAYER, TILE)
    top, left, down, right = land(offset, site, block[0], block[1], tap, sizes, LAYER)
    factor = factor_of(mask, site, block[0], block[1], tap, LAYER)
    plain = tl.zeros(top.shape, tl.float32)
    along_y, along_x = plain, plain
    for step in range(segments * TILE.chunks):
        first, chunk = start + step // TILE.chunks * LAYER.segment, step % TILE.chunks
        _, _, channel, real = channels_at(first, chunk, LAYER, TILE)
        offsets, inside = corners_of(site[0], top, left, channel, site[4] & real, sizes, LAYER)
        product = _flat(tl.zeros(offsets[0].shape, tl.float32), TILE)
        for outputs in range((LAYER.output_span + TILE.outputs - 1) // TILE.outputs):
            output, exists = _outputs_of(first // LAYER.weight_span, outputs, LAYER, TILE)
            places, present = _filters_of(output, tap, first, chunk, LAYER, TILE)
            filters = tl.load(weight + places, exists[:, None] & present, 0.0)
            incoming = _gradient_tile(grad, pixel, output, exists, sizes, LAYER)
            product = dot(incoming, filters, product, input.dtype.element_ty, PRECISION)
        passed = tl.reshape(product, offsets[0].shape)
        sums = tap_gradients(passed, slopes_of(gather(input, offsets, inside), down, right))
        plain, along_y, along_x = plain + sums[0], along_y + sums[1], along_x + sums[2]
        if grad_input is not None:
            scatter(grad_input, scale, offsets, inside, weights_of(down, right, factor), passed)
    store_tap_gradients(grad_offset, grad_mask, site, block, tap, factor, (plain, along_y, along_x), LAYER)


@triton.jit
def dense_weight_gradient(
    input, offset, mask, grad, partials, sizes, run, LAYER: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr
):
    """A program takes one tap's outputs × channels through a run of tiles, and writes one part of `partials`."""
    output_blocks: tl.constexpr = (LAYER.output_span + TILE.outputs - 1) // TILE.outputs
    groups: tl.constexpr = LAYER.channels // LAYER.weight_span
    tap, rest = tl.program_id(0) % LAYER.taps, tl.program_id(0) // LAYER.taps
    index, outputs, rest = rest % TILE.blocks, rest // TILE.blocks % output_blocks, rest // TILE.blocks // output_blocks
    weight_group, part = rest % groups, rest // groups
    first, chunk = first_of(weight_group, index, LAYER, TILE)
    block = channels_at(first, chunk, LAYER, TILE)
    output, exists = _outputs_of(weight_group, outputs, LAYER, TILE)
    offsets, real = _filters_of(output, tap, first, chunk, LAYER, TILE)
    total = tl.zeros(offsets.shape, tl.float32)
    tile, end = part * run, tl.minimum((part + 1) * run, tl.cdiv(sizes[4], TILE.pixels))
    while tile < end:
        pixel = pixels_of(tile, LAYER, TILE)
        samples = sample(input, offset, mask, site_of(pixel[:, None, None], sizes), block, tap, sizes, LAYER)
        incoming = _gradient_tile(grad, pixel, output, exists, sizes, LAYER)
        total = dot(tl.trans(incoming), _flat(samples, TILE), total, input.dtype.element_ty, PRECISION)
        tile += 1
    partials += part.to(tl.int64) * LAYER.outputs * LAYER.taps * LAYER.weight_span
    tl.store(partials + offsets, total, exists[:, None] & real)
