"""The depthwise input gradient with four atomic additions for each input value, not four for each sample.

A cell is the square between four input pixels; an image has (H + 1) × (W + 1) of them for each offset group.
`link_taps` chains together the taps that land in each cell, which all the group's channels share. `drain_cells` walks
the chains, sums each corner's share in registers, and adds the four sums to the gradient.

Taps are numbered through pixels × offset groups × taps. A link is a tap's number plus 1, and 0 ends a chain. Each tap
has a record of four words: the next link, its distances down and right, and its modulation. Offsets are 32-bit.
"""

import triton.language as tl

from ..launch import kernel
from .sampling import bilinear_weights, corners_of, modulation_of, pixels_in, position_of, site_of


@kernel
def link_taps(offset, mask, heads, records, sizes, images: tl.int32, LAYER: tl.constexpr, BLOCK: tl.constexpr):
    """`heads` starts at zero."""
    groups: tl.constexpr = LAYER.channels // LAYER.offset_channels
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tap, group = index % LAYER.taps, index // LAYER.taps % groups
    site = site_of(index // LAYER.taps // groups, pixels_in(images, sizes, LAYER), sizes)
    top, left, down, right = position_of(offset, site, group, site.valid, tap, sizes, LAYER)
    modulation = modulation_of(mask, site, group, site.valid, tap, LAYER)
    lands = site.valid & (top >= -1) & (top < sizes.height) & (left >= -1) & (left < sizes.width)
    cell = ((site.image * (sizes.height + 1) + top + 1) * (sizes.width + 1) + left + 1) * groups + group
    link = tl.atomic_xchg(heads + cell, 1 + index, lands, sem="relaxed").to(tl.float32, bitcast=True)
    word = tl.arange(0, 4)[None, :]
    record = tl.where(word < 2, tl.where(word == 0, link, down), tl.where(word == 2, right, modulation))
    tl.store(records + (4 * index + word), record, site.valid)


@kernel
def drain_cells(
    grad_output,
    weight,
    heads,
    records,
    grad_input,
    sizes,
    cells: tl.int32,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One warp to a program, so that no barrier stands between the steps of a walk. `weight` is taps × channels."""
    groups: tl.constexpr = LAYER.channels // LAYER.offset_channels
    chunks: tl.constexpr = (LAYER.offset_channels + CHANNELS - 1) // CHANNELS
    within = tl.program_id(0) % chunks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    group = tl.program_id(0) // chunks % groups
    channel, channel_valid = group * LAYER.offset_channels + within, within < LAYER.offset_channels
    cell = tl.program_id(0) // chunks // groups * CELLS + tl.arange(0, CELLS)[:, None]
    link = tl.load(heads + cell * groups + group, cell < cells, 0)
    used = (link > 0) & channel_valid
    top_left = tl.zeros((CELLS, CHANNELS), tl.float32)
    top_right, bottom_left, bottom_right = top_left, top_left, top_left
    while tl.max(link) > 0:
        valid, index = link > 0, link - 1
        record = records + 4 * index
        link = tl.load(record, valid, 0.0).to(tl.int32, bitcast=True)
        down, right = tl.load(record + 1, valid, 0.0), tl.load(record + 2, valid, 0.0)
        modulation = tl.load(record + 3, valid, 0.0)
        to_top_left, to_top_right, to_bottom_left, to_bottom_right = bilinear_weights(down, right, modulation)
        pixel, tap = index // (groups * LAYER.taps), index % LAYER.taps
        pointers = grad_output + (pixel * LAYER.channels + channel)
        grad_sample = tl.load(pointers, valid & channel_valid, 0.0).to(tl.float32)
        grad_sample *= tl.load(weight + (tap * LAYER.channels + channel), valid & channel_valid, 0.0).to(tl.float32)
        top_left += grad_sample * to_top_left
        top_right += grad_sample * to_top_right
        bottom_left += grad_sample * to_bottom_left
        bottom_right += grad_sample * to_bottom_right
    sums = top_left, top_right, bottom_left, bottom_right
    line = cell // (sizes.width + 1)
    image, top, left = line // (sizes.height + 1), line % (sizes.height + 1) - 1, cell % (sizes.width + 1) - 1
    corners = corners_of(image, top, left, channel, used, sizes, LAYER)
    for corner in tl.static_range(4):
        tl.atomic_add(grad_input + corners.offsets[corner], sums[corner], corners.inside[corner], sem="relaxed")
