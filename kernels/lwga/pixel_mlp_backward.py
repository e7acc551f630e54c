"""The per-pixel network's backward kernel, which sweeps the pixels twice and works the hidden map out again each time.

A program keeps one block of units and one of channels, so that its sums stay in registers. It writes them to its
part's row of `partials`: the gradients of the norm's bias and weight and of `reduce` in the first sweep, and that of
`expand` in the second, each in its parameter's own order.
"""

import triton.language as tl

from ..activation import activate_with_derivative, sigmoid
from ..batch_norm import saved_terms
from ..launch import kernel
from ..statistics import merge_sums
from ..tiles import load, locate, store, tiles_in, zeros_over
from .pixel_mlp_tiles import load_weights, product, project, read_grad, read_input


@kernel
def mlp_backward(
    parts,
    expand,
    reduce,
    norm,
    statistics,
    grad_output,
    logits,
    partials,
    grad_input,
    grad_hidden,
    pixels: tl.int64,
    SECOND: tl.constexpr,
    TILE: tl.constexpr,
    NET: tl.constexpr,
):
    """The grid counts blocks of units, parts, and blocks of channels.

    If one block holds every unit, the second sweep writes all of `grad_input`. Otherwise it writes only the gate's
    direct share there, and the rest is the product of the pixels × hidden `grad_hidden` and `expand`.
    """
    CHANNELS: tl.constexpr = TILE.map_channels
    PITCH: tl.constexpr = (2 + 2 * CHANNELS) * NET.hidden
    unit, first_step = tl.program_id(0) * NET.units + tl.arange(0, NET.units), tl.arange(0, NET.step)
    channel = tl.program_id(2) * TILE.channels + tl.arange(0, TILE.channels)
    before = load_weights(expand, False, unit, first_step, parts, TILE, NET)
    after = load_weights(reduce, True, unit, first_step, parts, TILE, NET)
    terms = saved_terms(norm, statistics, unit, NET.hidden)
    grad_bias, grad_weight = tl.zeros_like(terms.mean), tl.zeros_like(terms.mean)
    if SECOND and norm.mean is None:
        share = terms.scale / pixels.to(tl.float32)
        grad_bias = merge_sums(partials, tl.num_programs(1), PITCH, unit, NET.hidden, 8192) * share
        grad_weight = merge_sums(partials + NET.hidden, tl.num_programs(1), PITCH, unit, NET.hidden, 8192) * share
    grad_matrix = zeros_over(unit, channel)

    for tile in range(tl.program_id(1), tiles_in(pixels, TILE), tl.num_programs(1)):
        place = locate(tile, channel, pixels, TILE)
        hidden = project(expand, before, parts, None, None, unit, tile, pixels, TILE, NET)
        grad = project(reduce, after, parts, grad_output, logits, unit, tile, pixels, TILE, NET)
        # The hidden values of a zero past the last pixel could overflow half precision. The first sweep has none.
        centred = hidden - terms.mean[:, None]
        if not NET.repeats:
            centred = tl.where(place.valid[None, :], centred, 0.0)
        active, slope = activate_with_derivative(centred * terms.scale[:, None] + terms.bias[:, None], NET.activation)
        grad *= slope
        if not SECOND:
            grad_bias += tl.sum(grad, 1)
            grad_weight += tl.sum(grad * centred, 1)
            grad_z = read_grad(parts, grad_output, logits, place)
            grad_matrix = product(active, grad_z, grad_matrix, parts, NET)
        else:
            grad = (
                grad * terms.scale[:, None] - grad_bias[:, None] - centred * (grad_weight * terms.inverse_std)[:, None]
            )
            grad = grad.to(parts[0].pointer.dtype.element_ty)
            grad_matrix = product(grad, read_input(parts, place, pixels, TILE, NET), grad_matrix, parts, NET)
            direct = zeros_over(place.pixel, channel)
            if logits is not None:
                direct = load(grad_output, place) * (1.0 + sigmoid(load(logits, place)))
            if grad_hidden is not None:
                mine = place.valid[None, :] & (unit < NET.hidden)[:, None] & (tl.program_id(2) == 0)
                tl.store(grad_hidden + place.pixel[None, :] * NET.hidden + unit[:, None], grad, mine)
                if logits is not None:  # noqa: SIM102 (this test is made when compiling)
                    if tl.program_id(0) == 0:
                        store(grad_input, place, direct)
            elif grad_input is not None:
                weights = before if NET.resident else load_weights(expand, False, unit, channel, parts, TILE, NET)
                store(grad_input, place, product(tl.trans(grad), weights, None, parts, NET) + direct)

    row, exists = partials + tl.program_id(1).to(tl.int64) * PITCH, unit < NET.hidden
    mask = exists[:, None] & (channel < CHANNELS)[None, :]
    if SECOND:
        tl.store(row + (2 + CHANNELS) * NET.hidden + unit[:, None] * CHANNELS + channel[None, :], grad_matrix, mask)
    else:
        tl.store(row + unit, grad_bias, exists & (tl.program_id(2) == 0))
        tl.store(row + NET.hidden + unit, grad_weight * terms.inverse_std, exists & (tl.program_id(2) == 0))
        tl.store(row + (2 + channel[None, :]) * NET.hidden + unit[:, None], grad_matrix, mask)
