"""The Sobel stem in Triton: the launches of weights.py, forward.py and backward.py.

Nothing at full resolution is saved, so every pass works the features out again from the image. A BatchNorm on batch
statistics needs sums over the whole batch before anything can go through it, either way, and that sets the passes.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from steelblocks.layout import empty_map, is_channels_last
from steelblocks.ops.operation import needs_grad
from steelblocks.ops.sobel_stem import Weights, needs_branches, result_shape, unpack
from steelblocks.ops.track import Running

from ..batch_norm import Norm, norm_of, require_channels
from ..dot import conv_precision
from ..eca import Gates
from ..launch import Launch, block_size, cdiv, planned, processors
from ..shapes import require_shape
from ..statistics import empty_moments, sum_parts
from .backward import stem_branch_backward, stem_reduce_backward
from .forward import stem_features, stem_moments, stem_result
from .strips import WINDOW, Sizes, Stem
from .weights import (
    FILTER_BLOCK,
    NORM_BLOCK,
    Convolutions,
    NormGrads,
    PerNorm,
    Strided,
    stem_batch_norms,
    stem_branch_grads,
    stem_pack,
    stem_reduce_grads,
)


class Saved(NamedTuple):
    filters: Tensor
    mix: Tensor
    reduce: Tensor
    terms: Tensor
    means: Tensor
    gates: Tensor


class Program(NamedTuple):
    pixels: int
    warps: int
    resident: int  # the warps that a multiprocessor holds, by the kernel's registers
    slice_block: int = 32  # this and the next are `Sizes`'s
    stages: int = 2


class Programs(NamedTuple):
    forward: Program
    result: Program
    reduce_backward: Program
    branch_backward: Program


# By the block of channels, and the bytes in a value. All fit 99 KB of shared memory. Up to 32 channels none spills,
# unless fp32 goes without TF32.
_PROGRAMS = {
    (16, 2): Programs(Program(64, 2, 16), Program(64, 2, 16), Program(32, 2, 8), Program(32, 2, 12)),
    (16, 4): Programs(Program(32, 2, 16), Program(64, 2, 16), Program(16, 2, 8), Program(32, 2, 8)),
    (32, 2): Programs(Program(64, 4, 12), Program(64, 4, 16), Program(16, 4, 8), Program(16, 2, 8)),
    (32, 4): Programs(Program(16, 2, 8), Program(64, 4, 16), Program(16, 8, 8), Program(16, 4, 8)),
    (64, 2): Programs(Program(64, 4, 8), Program(64, 4, 16), Program(16, 4, 8), Program(16, 4, 8)),
    (64, 4): Programs(Program(16, 4, 8), Program(64, 4, 16), Program(16, 8, 8), Program(16, 4, 8)),
    (128, 2): Programs(Program(16, 4, 8), Program(32, 4, 16), Program(16, 8, 8), Program(16, 8, 8)),
    (128, 4): Programs(Program(16, 8, 8), Program(32, 4, 16), Program(16, 8, 8, 16, 1), Program(16, 8, 8)),
}


def _blocks(in_channels: int, channels: int) -> tuple[int, int]:
    """Of hidden channels, and of fused ones."""
    return block_size(2 * in_channels + channels // 2 + 1, 16), block_size(channels, 16)


def _allows_tf32() -> bool:
    """False for torch.compile, which cannot read the setting."""
    return not torch.compiler.is_compiling() and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def refusal(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> str | None:
    (_, in_channels, height, width), channels = image.shape, unpack(tensors)[0].reduce.shape[0]
    if in_channels > 3 or channels > 96:
        return "a program holds a pixel in registers, which take 3 input channels and 96 of the result"
    if channels > 32 and image.dtype == torch.float32 and needs_grad(image, *tensors) and not _allows_tf32():
        return "beyond 32 channels, the backward pass in full fp32 runs out of shared memory"
    return "an image's pixels are numbered in 32 bits" if height * width > 1 << 30 else None


def saved(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> list[Tensor]:
    weights, norms = unpack(tensors)
    channels, columns = int(weights.reduce.shape[0]), sum(norm.weight.shape[0] for norm in norms)
    hidden_block, block = _blocks(int(image.shape[1]), channels)
    packed = (3, WINDOW.value, hidden_block), (hidden_block, block), (9, block, block)
    tables = (4, columns), (image.shape[0], channels), (image.shape[0], channels)
    return [*map(image.new_empty, packed), *(image.new_empty(shape, dtype=torch.float32) for shape in tables)]


def _bands(strips: int, rows: int, resident: int) -> int:
    """Into how many bands to cut each strip, so that its programs fill whole waves. Starting one costs a few rows."""
    best = min(range(1, min(rows, 256) + 1), key=lambda n: cdiv(strips * n, resident) * (cdiv(rows, n) + 8))
    return cdiv(rows, cdiv(rows, best))


class _Plan:
    """The launches for one kind of call. None is compiled before it is made."""

    def __init__(self, image: Tensor, weights: Weights, columns: int, precision: str) -> None:
        self.images, in_channels, height, width = image.shape
        self.result_shape = _, self.channels, result_height, result_width = result_shape(image, weights)
        edges, channels, self.count = 2 * in_channels, self.channels, float(self.images * height * width)
        self.hidden, (self.hidden_block, block) = edges + channels // 2, _blocks(in_channels, channels)
        image_stride, channel_stride, row_stride, column_stride = image.stride()
        self.strides = image_stride, channel_stride, row_stride, tl.constexpr(column_stride)
        self.sides = height, width, result_height, result_width
        programs = _PROGRAMS[block, image.element_size()]

        def sizes(program: Program) -> Sizes:
            """Triton 3.6 takes the members of a constant tuple for constants only if each is marked as one."""
            sizes = Sizes(
                in_channels=in_channels,
                edges=edges,
                hidden=self.hidden,
                channels=channels,
                norms=columns,
                hidden_block=self.hidden_block,
                channel_block=block,
                slice_block=min(block, program.slice_block),
                pixels=program.pixels,
                warps=program.warps,
                stages=program.stages,
                precision=precision,
            )
            return Sizes._make(map(tl.constexpr, sizes))

        def walk(
            kernel: Any, program: Program, *last: Any, rows: int = height, across: int = width, each: int = 1
        ) -> Launch:
            """`each` programs for every band of every strip."""
            strips = self.images * cdiv(across, program.pixels) * each
            bands = _bands(strips, rows, processors(image.device) * program.resident // program.warps)
            return Launch(kernel, (strips * bands,), bands, *last, sizes(program), num_warps=program.warps)

        small, norm_programs = sizes(programs.forward), cdiv(channels, NORM_BLOCK.value)
        self.pack = Launch(stem_pack, (block,), small)
        self.hidden_moments = walk(stem_moments, programs.forward, False)
        self.fusion_moments = walk(stem_moments, programs.forward, True)
        self.features = walk(stem_features, programs.forward)
        self.parts = self.features.grid[0]
        self.hidden_norms = Launch(
            stem_batch_norms, (cdiv(channels // 2, NORM_BLOCK.value), 2), self.parts, False, small, num_warps=8
        )
        self.fusion_norm = Launch(stem_batch_norms, (norm_programs,), self.parts, True, small, num_warps=8)
        tiles = self.images * cdiv(result_height * result_width, programs.result.pixels)
        last = self.count, not is_channels_last(image), sizes(programs.result)
        self.result = Launch(stem_result, (tiles,), *last, num_warps=programs.result.warps)

        slices = cdiv(channels, programs.reduce_backward.slice_block)
        self.reduce_backward = walk(
            stem_reduce_backward, programs.reduce_backward, rows=result_height, across=result_width, each=2 * slices
        )
        self.reduce_parts = self.reduce_backward.grid[0] // slices
        grid = (norm_programs + cdiv(9 * channels * channels, FILTER_BLOCK.value),)
        parts = self.reduce_parts, self.reduce_parts // self.images
        self.reduce_grads = Launch(stem_reduce_grads, grid, self.count, *parts, small, num_warps=8)
        self.branch_backward = walk(stem_branch_backward, programs.branch_backward)
        self.hidden_backward = walk(stem_branch_backward, programs.branch_backward)
        self.branch_grads = Launch(stem_branch_grads, (self.hidden,), self.count, small)
        self.gates = Gates(self.images, channels, height * width, weights.attention)

    def stem(self, image: Tensor, packed: Saved) -> Stem:
        return Stem(image, *self.strides, *self.sides, packed.filters, packed.mix, packed.reduce, packed.terms)


def _plan(image: Tensor, tensors: Sequence[Any], others: Sequence[Tensor | None], extras: Saved) -> _Plan:
    weights, columns, precision = unpack(tensors)[0], extras.terms.shape[1], conv_precision()
    settings = image.shape, image.device, precision, *[w if w is None else w.shape for w in weights]
    return planned(_Plan, (image, *tensors, *others), settings, image, weights, columns, precision)


def _strided(*tensors: Tensor) -> Convolutions:
    return Convolutions(*[Strided(x, *x.stride()) for x in tensors])


def _require_widths(in_channels: int, channels: int, weights: Weights, norms: Sequence[Norm | None]) -> None:
    edges, half = 2 * in_channels, channels // 2
    require_shape("the weight that mixes the stem's edges", (half, edges, 1, 1), weights.edge_mix)
    require_shape("the stem's texture weight", (half, in_channels, 3, 3), weights.texture)
    require_shape("the stem's fusion weight", (channels, 2 * half, 1, 1), weights.fusion)
    require_shape("the stem's last weight", (channels, channels, 3, 3), weights.reduce)
    for width, norm in zip((edges, half, channels, channels), norms, strict=True):
        require_channels(width, norm or ())


def forward(image: Tensor, *tensors: Any, eps: Sequence[float], running: Sequence[Running | None] = ()) -> list[Tensor]:
    (weights, given), extras = unpack(tensors), Saved(*saved(image, *tensors, eps=eps))
    plan = _plan(image, tensors, [x for buffers in running for x in (buffers[:3] if buffers else (None,))], extras)
    stem = plan.stem(image, extras)
    statistics = extras.terms.new_empty((2, extras.terms.shape[1]))
    norms = PerNorm(*[norm_of(*norm, *rest) for norm, *rest in itertools.zip_longest(given, eps, running)])
    _require_widths(image.shape[1], plan.channels, weights, norms)
    convolutions = _strided(weights.edge_mix, weights.texture, weights.fusion, weights.reduce)
    plan.pack(stem, convolutions, norms, statistics)
    if norms.edges.mean is None or norms.texture.mean is None:
        moments = empty_moments(image, plan.parts, plan.hidden)
        plan.hidden_moments(stem, moments)
        plan.hidden_norms(stem, norms, moments, statistics)
    if norms.fusion.mean is None:
        moments = empty_moments(image, plan.parts, plan.channels)
        plan.fusion_moments(stem, moments)
        plan.fusion_norm(stem, norms, moments, statistics)
    features = image.new_empty((plan.images, *image.shape[2:], plan.channels))
    partials = statistics.new_empty((plan.parts, plan.channels))
    plan.features(stem, features, partials)
    plan.gates.forward(partials, weights.attention, extras.means, extras.gates)
    result = empty_map(image, *plan.result_shape)
    plan.result(stem, features, extras.gates, result, norms, statistics)
    return [result, statistics, *extras]


def _grad_image(image: Tensor, grad_hidden: Tensor, filters: Tensor) -> Tensor:
    by_channel = filters.view(3, 2, 4, 2, -1).permute(4, 1, 3, 0, 2).flatten(1, 2)  # see `window_taps`
    weight = by_channel[: grad_hidden.shape[3], : image.shape[1], :, :3]
    return F.conv_transpose2d(grad_hidden.permute(0, 3, 1, 2), weight, padding=1)


def backward(
    grad_output: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], image: Tensor, *tensors: Any, eps: Any
) -> list[Tensor | None]:
    (weights, norms), kept = unpack(tensors), Saved(*extras[1:])
    grad_output = grad_output.to(image.dtype).contiguous(memory_format=torch.channels_last)
    plan = _plan(image, tensors, (grad_output, *kept), kept)
    stem = plan.stem(image, kept)
    empty, channels, parts = kept.terms.new_empty, plan.channels, plan.reduce_parts
    convolutions = weights.edge_mix, weights.texture, weights.fusion, weights.reduce
    grads = _strided(*map(torch.empty_like, convolutions))
    grad_norms = PerNorm(
        *[
            NormGrads(torch.empty_like(norm.weight), torch.empty_like(norm.bias), tl.constexpr(norm.mean is None))
            for norm in norms
        ]
    )

    grad_gated = image.new_empty((plan.images, *image.shape[2:], channels))
    filter_sums = empty((parts // 2, 9, channels, channels))
    gate_sums, norm_sums = empty((parts, channels)), empty((parts, 4, channels))
    plan.reduce_backward(stem, grad_output, kept.gates, grad_gated, filter_sums, gate_sums, norm_sums)
    offsets = grad_attention = grad_image = None
    if weights.attention is not None:
        offsets, grad_attention = plan.gates.backward(gate_sums, weights.attention, kept.means, kept.gates)
    grad_means = empty((2, kept.terms.shape[1]))
    plan.reduce_grads(filter_sums, norm_sums, offsets, grads.reduce, grad_norms.fusion, grad_means)

    if needs_branches(needs):
        inputs = stem, grad_gated, kept.gates, offsets, grad_means
        partials = empty((plan.branch_backward.grid[0], channels + 6 * WINDOW.value, plan.hidden_block))
        plan.branch_backward(*inputs, partials, None)
        plan.branch_grads(stem, sum_parts(partials), _strided(*convolutions), grads, grad_norms, grad_means)
        if needs[0]:
            grad_hidden = image.new_empty((plan.images, *image.shape[2:], plan.hidden))
            plan.hidden_backward(*inputs, None, grad_hidden)
            grad_image = _grad_image(image, grad_hidden, kept.filters)

    edge_mix, texture, fusion, reduce = [grad.pointer for grad in grads]
    results = [grad_image, *Weights(edge_mix, texture, fusion, grad_attention, reduce)]
    for grad in grad_norms:
        results += [None] * 4 if grad is None else [grad.weight, grad.bias, None, None]
    return [grad if need else None for grad, need in zip(results, needs, strict=True)]
