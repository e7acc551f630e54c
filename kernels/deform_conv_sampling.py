"""Where a tap lands, the four values around it, and the gradients that flow back through them.

Tiles have three axes: pixels × segments × channels. A segment is a run of channels with one offset group and one
weight group, so coordinates are worked out once for a pixel and segment, whether it holds one channel or hundreds.
Pixels are counted through the whole batch. The input and every gradient like it are dense and channels-last; offsets,
masks and results are views (see `tiles`).
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Layer(NamedTuple):
    """What a kernel is compiled for. Map sizes come at run time: height, width, their outputs', and all pixels."""

    channels: int
    outputs: int
    weight_span: int  # channels in a weight group; all of them when depthwise
    output_span: int  # outputs in a weight group
    offset_span: int  # channels in an offset group
    segment: int
    taps: int
    columns: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    wide: bool  # 64-bit offsets


class Tile(NamedTuple):
    pixels: int
    segments: int
    channels: int  # of each segment
    chunks: int  # blocks of channels in a segment
    blocks: int  # in a weight group
    outputs: int


@triton.jit
def widen(index, LAYER: tl.constexpr):
    if LAYER.wide:
        index = tl.cast(index, tl.int64)
    return index


@triton.jit
def pixels_of(tile, LAYER: tl.constexpr, TILE: tl.constexpr):
    return widen(tile, LAYER) * TILE.pixels + tl.arange(0, TILE.pixels)


@triton.jit
def site_of(pixel, sizes):
    """Output pixels' image, place in it, row and column, and whether they exist."""
    image = pixel // (sizes[2] * tl.cast(sizes[3], pixel.dtype))
    place = pixel - image * sizes[2] * sizes[3]
    row = place // sizes[3]
    return image, place, row.to(tl.int32), (place - row * sizes[3]).to(tl.int32), pixel < sizes[4]


@triton.jit
def in_batch(site, batch, images):
    """The same site in a buffer of partial results, which holds several batches."""
    return site[0] + batch.to(site[0].dtype) * images, site[1], site[2], site[3], site[4]


@triton.jit
def channels_at(first, chunk, LAYER: tl.constexpr, TILE: tl.constexpr):
    """For the segments from channel `first` on: offset groups and which exist, then channels and which exist."""
    step = tl.arange(0, TILE.segments)[None, :, None] * LAYER.segment
    within = chunk * TILE.channels + tl.arange(0, TILE.channels)[None, None, :]
    exists = first % LAYER.weight_span + step < LAYER.weight_span
    start = widen(first + step, LAYER)
    return start // LAYER.offset_span, exists, start + within, exists & (within < LAYER.segment)


@triton.jit
def first_of(weight_group, block, LAYER: tl.constexpr, TILE: tl.constexpr):
    """The first channel and the chunk, for `channels_at`, of one of a weight group's blocks."""
    first = weight_group * LAYER.weight_span + block // TILE.chunks * (TILE.segments * LAYER.segment)
    return first, block % TILE.chunks


@triton.jit
def address(view, site, channel):
    return view[0] + (site[0] * view[1] + site[1] * view[2] + channel * view[3])


@triton.jit
def _coordinate(origin, shift, size):
    """The lower neighbour and the distance from it. NaN has no neighbours, and its distance stays NaN."""
    position = origin.to(tl.float32) + shift.to(tl.float32)
    end = tl.cast(size, tl.float32)
    position = tl.where(position < -2.0, -2.0, tl.where(position > end, end, position))
    lower = tl.floor(tl.where(position == position, position, -2.0))
    return lower.to(tl.int32), position - lower


@triton.jit
def land(offset, site, group, exists, tap, sizes, LAYER: tl.constexpr):
    """The row and column above and left of a tap, and the distances from them."""
    pointers, live = address(offset, site, 2 * (group * LAYER.taps + tap)), site[4] & exists
    row = site[2] * LAYER.stride_y + (tap // LAYER.columns * LAYER.dilation_y - LAYER.padding_y)
    column = site[3] * LAYER.stride_x + (tap % LAYER.columns * LAYER.dilation_x - LAYER.padding_x)
    top, down = _coordinate(row, tl.load(pointers, live, 0.0), sizes[0])
    left, right = _coordinate(column, tl.load(pointers + offset[3], live, 0.0), sizes[1])
    return top, left, down, right


@triton.jit
def factor_of(mask, site, group, exists, tap, LAYER: tl.constexpr):
    factor = 1.0
    if mask is not None:
        factor = tl.load(address(mask, site, group * LAYER.taps + tap), site[4] & exists, 0.0).to(tl.float32)
    return factor


@triton.jit
def corners_of(image, top, left, channel, live, sizes, LAYER: tl.constexpr):
    """The four neighbours' offsets in the input, row by row, and which of them are inside it."""
    upper = ((image * sizes[0] + top) * sizes[1] + left) * LAYER.channels + channel
    lower = upper + widen(sizes[1], LAYER) * LAYER.channels
    above, below = live & (top >= 0) & (top < sizes[0]), live & (top >= -1) & (top < sizes[0] - 1)
    before, after = (left >= 0) & (left < sizes[1]), (left >= -1) & (left < sizes[1] - 1)
    offsets = upper, upper + LAYER.channels, lower, lower + LAYER.channels
    return offsets, (above & before, above & after, below & before, below & after)


@triton.jit
def weights_of(down, right, factor):
    upper, lower = (1.0 - down) * factor, down * factor
    return upper * (1.0 - right), upper * right, lower * (1.0 - right), lower * right


@triton.jit
def gather(input, offsets, inside):
    values = ()
    for corner in tl.static_range(4):
        values += (tl.load(input + offsets[corner], inside[corner], 0.0).to(tl.float32),)
    return values


@triton.jit
def blend(values, weights):
    return values[0] * weights[0] + values[1] * weights[1] + values[2] * weights[2] + values[3] * weights[3]


@triton.jit
def sample(input, offset, mask, site, block, tap, sizes, LAYER: tl.constexpr):
    """One tap's masked samples for a block of channels; zero where the pixel or the channel does not exist."""
    top, left, down, right = land(offset, site, block[0], block[1], tap, sizes, LAYER)
    offsets, inside = corners_of(site[0], top, left, block[2], site[4] & block[3], sizes, LAYER)
    factor = factor_of(mask, site, block[0], block[1], tap, LAYER)
    return blend(gather(input, offsets, inside), weights_of(down, right, factor))


@triton.jit
def slopes_of(values, down, right):
    """Unmasked samples, and their right-hand derivatives along y and x."""
    across_upper, across_lower = values[1] - values[0], values[3] - values[2]
    upper = values[0] + across_upper * right
    along_y = values[2] + across_lower * right - upper
    return upper + along_y * down, along_y, across_upper + (across_lower - across_upper) * down


@triton.jit
def tap_gradients(passed, slopes):
    """For each pixel and segment: the samples' gradient times each of `slopes_of`, summed over the channels."""
    sums = ()
    for index in tl.static_range(3):
        sums += (tl.sum(passed * slopes[index], 2, keep_dims=True),)
    return sums


@triton.jit
def store_tap_gradients(grad_offset, grad_mask, site, block, tap, factor, sums, LAYER: tl.constexpr):
    index, live = block[0] * LAYER.taps + tap, site[4] & block[1]
    if grad_offset is not None:
        pointers = address(grad_offset, site, 2 * index)
        tl.store(pointers, sums[1] * factor, live)
        tl.store(pointers + grad_offset[3], sums[2] * factor, live)
    if grad_mask is not None:
        tl.store(address(grad_mask, site, index), sums[0], live)


@triton.jit
def scatter(grad_input, scale, offsets, inside, weights, passed):
    """Adds the samples' gradient to their corners. With a `scale`, in fixed point, where order makes no difference."""
    for corner in tl.static_range(4):
        share = passed * weights[corner]
        if scale is not None:
            share = (share * tl.load(scale)).to(tl.int64)
        tl.atomic_add(grad_input + offsets[corner], share, inside[corner], sem="relaxed")
