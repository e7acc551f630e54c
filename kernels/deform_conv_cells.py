"""The depthwise input gradient with four atomic additions for each input value, not four for each sample.

A cell is the square between four input pixels; an image has (H + 1) × (W + 1) of them for each offset group.
`link_taps` chains together the taps that land in each cell, which all the group's channels share. `drain_cells` walks
the chains, sums each corner's share in registers, and adds the four sums to the gradient.

A link is 1 + pixel × taps + tap, with the pixel counted within its image; 0 ends a chain. Offsets are 32-bit.
"""

import triton
import triton.language as tl

from .deform_conv_sampling import corners_of, factor_of, land, site_of, weights_of


@triton.jit
def link_taps(offset, heads, links, sizes, LAYER: tl.constexpr, BLOCK: tl.constexpr):
    """`heads` starts at zero. `links` is pixels × offset groups × taps."""
    groups: tl.constexpr = LAYER.channels // LAYER.offset_span
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tap, group = index % LAYER.taps, index // LAYER.taps % groups
    site = site_of(index // LAYER.taps // groups, sizes)
    top, left, _, _ = land(offset, site, group, site[4], tap, sizes, LAYER)
    lands = site[4] & (top >= -1) & (top < sizes[0]) & (left >= -1) & (left < sizes[1])
    cell = ((site[0] * (sizes[0] + 1) + top + 1) * (sizes[1] + 1) + left + 1) * groups + group
    previous = tl.atomic_xchg(heads + cell, 1 + site[1] * LAYER.taps + tap, lands, sem="relaxed")
    tl.store(links + index, previous, lands)


@triton.jit
def drain_cells(
    offset,
    mask,
    weight,
    grad,
    heads,
    links,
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
    line = cell // (sizes[1] + 1)
    image, top, left = line // (sizes[0] + 1), line % (sizes[0] + 1) - 1, cell % (sizes[1] + 1) - 1
    link = tl.load(heads + cell * groups + group, cell < cells, 0)
    offsets, inside = corners_of(image, top, left, channel, (link > 0) & real, sizes, LAYER)
    first = tl.zeros((CELLS, CHANNELS), tl.float32)
    second, third, fourth = first, first, first
    while tl.max(link) > 0:
        live, place, tap = link > 0, (link - 1) // LAYER.taps, (link - 1) % LAYER.taps
        pixel = image * sizes[2] * sizes[3] + place
        link = tl.load(links + (pixel * groups + group) * LAYER.taps + tap, live, 0)
        site = image, place, place // sizes[3], place % sizes[3], live
        _, _, down, right = land(offset, site, group, live, tap, sizes, LAYER)
        weights = weights_of(down, right, factor_of(mask, site, group, live, tap, LAYER))
        passed = tl.load(grad + (pixel * LAYER.channels + channel), live & real, 0.0).to(tl.float32)
        passed *= tl.load(weight + (tap * LAYER.channels + channel), live & real, 0.0).to(tl.float32)
        first += passed * weights[0]
        second += passed * weights[1]
        third += passed * weights[2]
        fourth += passed * weights[3]
    sums = first, second, third, fourth
    for corner in tl.static_range(4):
        tl.atomic_add(grad_input + offsets[corner], sums[corner], inside[corner], sem="relaxed")
