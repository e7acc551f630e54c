"""The per-pixel network's forward kernels: the hidden map's moments, and the result."""

import triton
import triton.language as tl

from ..activation import activate, sigmoid
from ..batch_norm import load_statistics, normalise, record_statistics, terms_of
from ..launch import kernel
from ..statistics import add_distances, start_distances, store_moments
from ..tiles import load, locate, program_share, store, tiles_in, zeros_over
from .pixel_mlp_tiles import load_weights, product, project


@kernel
def mlp_moments(parts, expand, moments, pixels: tl.int64, TILE: tl.constexpr, NET: tl.constexpr):
    """Axis 0 of the grid counts blocks of units, so that programs which read the same pixels run together."""
    unit, channel = tl.program_id(0) * NET.units + tl.arange(0, NET.units), tl.arange(0, NET.step)
    part, weights = tl.program_id(1), load_weights(expand, False, unit, channel, parts, TILE, NET)
    hidden = project(expand, weights, parts, None, None, unit, part, pixels, TILE, NET)
    sums = start_distances(hidden, locate(part, channel, pixels, TILE).valid, 1)
    for tile in range(part, tiles_in(pixels, TILE), tl.num_programs(1)):
        hidden = project(expand, weights, parts, None, None, unit, tile, pixels, TILE, NET)
        sums = add_distances(sums, hidden, locate(tile, channel, pixels, TILE).valid, 1)
    store_moments(moments, part, unit, NET.hidden, sums, 1)


@triton.jit
def _load_block(parts, expand, reduce, norm, first, channel, TILE: tl.constexpr, NET: tl.constexpr):
    """The units from `first` on, their weights on either side, and their norm as a scale and a shift."""
    unit = first + tl.arange(0, NET.units)
    terms = terms_of(norm, load_statistics(norm.mean, norm.variance, unit, NET.hidden), unit, NET.hidden)
    before = load_weights(expand, False, unit, tl.arange(0, NET.step), parts, TILE, NET)
    after = load_weights(reduce, True, unit, channel, parts, TILE, NET)
    return unit, before, after, terms.scale[:, None], (terms.bias - terms.mean * terms.scale)[:, None]


@triton.jit
def _add_block(z, block, parts, expand, tile, pixels, TILE: tl.constexpr, NET: tl.constexpr):
    unit, before, after, scale, shift = block
    hidden = project(expand, before, parts, None, None, unit, tile, pixels, TILE, NET)
    active = activate(hidden * scale + shift, NET.activation).to(parts[0].pointer.dtype.element_ty)
    return product(tl.trans(active), after, z, parts, NET)


@kernel
def mlp_forward(
    parts,
    expand,
    reduce,
    norm,
    statistics,
    skip,
    out_norm,
    logits,
    result,
    pixels: tl.int64,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
    NET: tl.constexpr,
):
    """`norm` has its statistics. They are copied to `statistics`, and z to `logits`, unless those are None."""
    part, parts_in_all, channel = program_share(TILE)
    if tl.program_id(0) == 0:
        for start in range(0, NET.hidden, 256):
            index = start + tl.arange(0, 256)
            found = load_statistics(norm.mean, norm.variance, index, NET.hidden, pixels.to(tl.float32))
            record_statistics(norm, found, statistics, NET.hidden, index, NET.hidden)
    block = _load_block(parts, expand, reduce, norm, 0, channel, TILE, NET)
    for tile in range(part, tiles_in(pixels, TILE), parts_in_all):
        place, z = locate(tile, channel, pixels, TILE), zeros_over(tl.arange(0, TILE.pixels), channel)
        if NET.resident and NET.hidden <= NET.units:
            z = _add_block(z, block, parts, expand, tile, pixels, TILE, NET)
        else:
            for first in tl.range(0, NET.hidden, NET.units, num_stages=1):
                own = _load_block(parts, expand, reduce, norm, first, channel, TILE, NET)
                z = _add_block(z, own, parts, expand, tile, pixels, TILE, NET)
        if logits is not None:
            store(logits, place, z)
        if GATED:
            x = load(parts[0], place)
            z = x + x * sigmoid(z)
        elif skip is not None:
            given = load_statistics(out_norm.mean, out_norm.variance, channel, TILE.map_channels)
            z = load(skip, place) + normalise(z, terms_of(out_norm, given, channel, TILE.map_channels))
        store(result, place, z)
