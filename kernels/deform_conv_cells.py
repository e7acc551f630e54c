"""The depthwise input gradient with four atomic additions for each input value, not four for each sample.

A cell is the square between four input pixels; an image has (H + 1) × (W + 1) of them for each offset group.
`link_taps` chains together the taps that land in each cell, which all the group's channels share. `drain_cells` walks
the chains, sums each corner's share in registers, and adds the four sums to the gradient.

Taps are numbered through pixels × offset groups × taps. A link is a tap's number plus 1, and 0 ends a chain. Each tap
has a record of four words: the next link, its distances down and right, and its mask. Offsets are 32-bit.
"""

import triton
import triton.language as tl

from .deform_conv_sampling import corners_of, factor_of, land, site_of, weights_of


@triton.jit
def link_taps(offset, mask, heads, records, sizes, LAYER: tl.constexpr, BLOCK: tl.constexpr):
    """`heads` starts at zero."""
    groups: tl.constexpr = LAYER.channels // LAYER.offset_span
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    tap, group = index % LAYER.taps, index // LAYER.taps % groups
    site = site_of(index // LAYER.taps // groups, sizes)
    top, left, down, right = land(offset, site, group, site[4], tap, sizes, LAYER)
    factor = factor_of(mask, site, group, site[4], tap, LAYER)
    lands = site[4] & (top >= -1) & (top < sizes[0]) & (left >= -1) & (left < sizes[1])
    cell = ((site[0] * (sizes[0] + 1) + top + 1) * (sizes[1] + 1) + left + 1) * groups + group
    link = tl.atomic_xchg(heads + cell, 1 + index, lands, sem="relaxed").to(tl.float32, bitcast=True)
    word = tl.arange(0, 4)[None, :]
    record = tl.where(word < 2, tl.where(word == 0, link, down), tl.where(word == 2, right, factor))
    tl.store(records + (4 * index + word), record, site[4])


@triton.jit
def drain_cells(
    grad,
    weight,
    heads,
    records,
    grad_input,
    sizes,
    cells,
    LAYER: tl.constexpr,
    CELLS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """One warp to a program, so that no barrier stands between the steps of a walk. `weight` is taps × channels."""
    groups: tl.constexpr = LAYER.channels // LAYER.offset_span
    chunks: tl.constexpr = (LAYER.offset_span + CHANNELS - 1) // CHANNELS
    within = tl.program_id(0) % chunks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    group = tl.program_id(0) // chunks % groups
    channel, real = group * LAYER.offset_span + within, within < LAYER.offset_span
    cell = tl.program_id(0) // chunks // groups * CELLS + tl.arange(0, CELLS)[:, None]
    link = tl.load(heads + cell * groups + group, cell < cells, 0)
    used = (link > 0) & real
    first = tl.zeros((CELLS, CHANNELS), tl.float32)
    second, third, fourth = first, first, first
    while tl.max(link) > 0:
        live, index = link > 0, link - 1
        record = records + 4 * index
        link = tl.load(record, live, 0.0).to(tl.int32, bitcast=True)
        down, right = tl.load(record + 1, live, 0.0), tl.load(record + 2, live, 0.0)
        weights = weights_of(down, right, tl.load(record + 3, live, 0.0))
        pixel, tap = index // (groups * LAYER.taps), index % LAYER.taps
        passed = tl.load(grad + (pixel * LAYER.channels + channel), live & real, 0.0).to(tl.float32)
        passed *= tl.load(weight + (tap * LAYER.channels + channel), live & real, 0.0).to(tl.float32)
        first += passed * weights[0]
        second += passed * weights[1]
        third += passed * weights[2]
        fourth += passed * weights[3]
    sums = first, second, third, fourth
    line = cell // (sizes[1] + 1)
    image, top, left = line // (sizes[0] + 1), line % (sizes[0] + 1) - 1, cell % (sizes[1] + 1) - 1
    offsets, inside = corners_of(image, top, left, channel, used, sizes, LAYER)
    for corner in tl.static_range(4):
        tl.atomic_add(grad_input + offsets[corner], sums[corner], inside[corner], sem="relaxed")
