"""Where a tap lands, the four values around it, and the gradients that flow back through them.

Tiles have three axes: pixels × segments × channels. A segment is a run of channels with one offset group and one
weight group, so coordinates are worked out once for a pixel and segment, whether it holds one channel or hundreds.
Pixels are counted through the whole batch. The input and every gradient like it are dense and channels-last; offsets,
masks and results are views (see `tiles`).
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Layer(NamedTuple):
    """What a kernel is compiled for."""

    channels: int
    outputs: int
    group_channels: int  # channels in a weight group; all of them when depthwise
    group_outputs: int  # outputs in a weight group
    offset_channels: int  # channels in an offset group
    segment: int  # channels in a segment
    taps: int
    kernel_width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    int64: bool  # offsets need 64 bits


class Tile(NamedTuple):
    pixels: int
    segments: int
    channels: int  # of each segment
    chunks: int  # blocks of channels in a segment
    blocks: int  # in a weight group
    outputs: int


class Sizes(NamedTuple):
    """One image's, at run time. Triton specialises on these, so the number of images is passed apart."""

    height: int
    width: int
    out_height: int
    out_width: int
    out_pixels: int


class Site(NamedTuple):
    """Output pixels."""

    image: Any
    pixel: Any  # within the image
    y: Any
    x: Any
    valid: Any


class ChannelBlock(NamedTuple):
    group: Any  # each segment's offset group
    group_valid: Any
    channel: Any
    valid: Any


class Position(NamedTuple):
    """Where a tap samples the input: the row above and the column to the left, and the distances from them."""

    top: Any
    left: Any
    down: Any
    right: Any


class Corners(NamedTuple):
    """The four pixels around a position, row by row."""

    offsets: Any  # into the input
    inside: Any


class Derivatives(NamedTuple):
    """With respect to a tap's modulation and, but for a factor of that, to its two coordinates."""

    modulation: Any
    y: Any
    x: Any


@triton.jit
def widen(index, LAYER: tl.constexpr):
    if LAYER.int64:
        index = tl.cast(index, tl.int64)
    return index


@triton.jit
def pixels_of(tile, LAYER: tl.constexpr, TILE: tl.constexpr):
    return widen(tile, LAYER) * TILE.pixels + tl.arange(0, TILE.pixels)


@triton.jit
def pixels_in(images, sizes, LAYER: tl.constexpr):
    """The output's pixels in the whole batch."""
    return widen(images, LAYER) * sizes.out_pixels


@triton.jit
def site_of(pixel, pixels, sizes):
    image = pixel // (sizes.out_height * tl.cast(sizes.out_width, pixel.dtype))
    within = pixel - image * sizes.out_height * sizes.out_width
    y = within // sizes.out_width
    return Site(image, within, y.to(tl.int32), (within - y * sizes.out_width).to(tl.int32), pixel < pixels)


@triton.jit
def in_batch(site, batch, images):
    """The same site in a buffer of partial results, which holds several batches."""
    return Site(site.image + batch.to(site.image.dtype) * images, site.pixel, site.y, site.x, site.valid)


@triton.jit
def channels_at(first, chunk, LAYER: tl.constexpr, TILE: tl.constexpr):
    """One chunk of each of the segments from channel `first` on."""
    step = tl.arange(0, TILE.segments)[None, :, None] * LAYER.segment
    within = chunk * TILE.channels + tl.arange(0, TILE.channels)[None, None, :]
    valid = first % LAYER.group_channels + step < LAYER.group_channels
    start = widen(first + step, LAYER)
    return ChannelBlock(start // LAYER.offset_channels, valid, start + within, valid & (within < LAYER.segment))


@triton.jit
def first_of(weight_group, block, LAYER: tl.constexpr, TILE: tl.constexpr):
    """The first channel and the chunk, for `channels_at`, of one of a weight group's blocks."""
    first = weight_group * LAYER.group_channels + block // TILE.chunks * (TILE.segments * LAYER.segment)
    return first, block % TILE.chunks


@triton.jit
def address(view, site, channel):
    return view.pointer + (
        site.image * view.image_stride + site.pixel * view.pixel_stride + channel * view.channel_stride
    )


@triton.jit
def _coordinate(origin, shift, size):
    """The lower neighbour and the distance from it. NaN has no neighbours, and its distance stays NaN."""
    position = origin.to(tl.float32) + shift.to(tl.float32)
    end = tl.cast(size, tl.float32)
    position = tl.where(position < -2.0, -2.0, tl.where(position > end, end, position))
    lower = tl.floor(tl.where(position == position, position, -2.0))
    return lower.to(tl.int32), position - lower


@triton.jit
def position_of(offset, site, group, group_valid, tap, sizes, LAYER: tl.constexpr):
    pointers, valid = address(offset, site, 2 * (group * LAYER.taps + tap)), site.valid & group_valid
    y = site.y * LAYER.stride_y + (tap // LAYER.kernel_width * LAYER.dilation_y - LAYER.padding_y)
    x = site.x * LAYER.stride_x + (tap % LAYER.kernel_width * LAYER.dilation_x - LAYER.padding_x)
    top, down = _coordinate(y, tl.load(pointers, valid, 0.0), sizes.height)
    left, right = _coordinate(x, tl.load(pointers + offset.channel_stride, valid, 0.0), sizes.width)
    return Position(top, left, down, right)


@triton.jit
def modulation_of(mask, site, group, group_valid, tap, LAYER: tl.constexpr):
    modulation = 1.0
    if mask is not None:
        pointers = address(mask, site, group * LAYER.taps + tap)
        modulation = tl.load(pointers, site.valid & group_valid, 0.0).to(tl.float32)
    return modulation


@triton.jit
def corners_of(image, top, left, channel, valid, sizes, LAYER: tl.constexpr):
    upper = ((image * sizes.height + top) * sizes.width + left) * LAYER.channels + channel
    lower = upper + widen(sizes.width, LAYER) * LAYER.channels
    has_top, has_bottom = valid & (top >= 0) & (top < sizes.height), valid & (top >= -1) & (top < sizes.height - 1)
    has_left, has_right = (left >= 0) & (left < sizes.width), (left >= -1) & (left < sizes.width - 1)
    offsets = upper, upper + LAYER.channels, lower, lower + LAYER.channels
    return Corners(offsets, (has_top & has_left, has_top & has_right, has_bottom & has_left, has_bottom & has_right))


@triton.jit
def bilinear_weights(down, right, modulation):
    upper, lower = (1.0 - down) * modulation, down * modulation
    return upper * (1.0 - right), upper * right, lower * (1.0 - right), lower * right


@triton.jit
def gather(input, corners):
    values = ()
    for corner in tl.static_range(4):
        values += (tl.load(input + corners.offsets[corner], corners.inside[corner], 0.0).to(tl.float32),)
    return values


@triton.jit
def interpolate(values, weights):
    total = values[0] * weights[0]
    for corner in tl.static_range(1, 4):
        total += values[corner] * weights[corner]
    return total


@triton.jit
def sample(input, offset, mask, site, block, tap, sizes, LAYER: tl.constexpr):
    """One tap's modulated samples for a block of channels; zero where the pixel or the channel does not exist."""
    at = position_of(offset, site, block.group, block.group_valid, tap, sizes, LAYER)
    corners = corners_of(site.image, at.top, at.left, block.channel, site.valid & block.valid, sizes, LAYER)
    modulation = modulation_of(mask, site, block.group, block.group_valid, tap, LAYER)
    return interpolate(gather(input, corners), bilinear_weights(at.down, at.right, modulation))


@triton.jit
def derivatives_of(values, at):
    """Those of the samples. At a whole coordinate it is the right-hand derivative."""
    top_left, top_right, bottom_left, bottom_right = values
    across_top, across_bottom = top_right - top_left, bottom_right - bottom_left
    upper = top_left + across_top * at.right
    along_y = bottom_left + across_bottom * at.right - upper
    return Derivatives(upper + along_y * at.down, along_y, across_top + (across_bottom - across_top) * at.down)


@triton.jit
def sum_tap_gradients(grad_sample, derivatives):
    """Those of the loss, for each pixel and segment."""
    return Derivatives(
        tl.sum(grad_sample * derivatives.modulation, 2, keep_dims=True),
        tl.sum(grad_sample * derivatives.y, 2, keep_dims=True),
        tl.sum(grad_sample * derivatives.x, 2, keep_dims=True),
    )


@triton.jit
def store_tap_gradients(grad_offset, grad_mask, site, block, tap, modulation, sums, LAYER: tl.constexpr):
    index, valid = block.group * LAYER.taps + tap, site.valid & block.group_valid
    if grad_offset is not None:
        pointers = address(grad_offset, site, 2 * index)
        tl.store(pointers, sums.y * modulation, valid)
        tl.store(pointers + grad_offset.channel_stride, sums.x * modulation, valid)
    if grad_mask is not None:
        tl.store(address(grad_mask, site, index), sums.modulation, valid)


@triton.jit
def scatter(grad_input, scale, corners, weights, grad_sample):
    """Adds the samples' gradient to their corners. With a `scale`, in fixed point, where order makes no difference."""
    for corner in tl.static_range(4):
        share = grad_sample * weights[corner]
        if scale is not None:
            share = (share * tl.load(scale)).to(tl.int64)
        tl.atomic_add(grad_input + corners.offsets[corner], share, corners.inside[corner], sem="relaxed")
