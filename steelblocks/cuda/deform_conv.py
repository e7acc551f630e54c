"""Depthwise deformable convolution in CUDA C++."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelblocks.cuda import Stream, current_stream, native
from steelblocks.determinism import must_be_repeatable
from steelblocks.layout import empty_pixels, pitched
from steelblocks.ops.window import Window, flatten, is_depthwise


class Deformation(NamedTuple):
    """What every kernel is told. The channels, the height and the width are the input's."""

    stream: Stream
    channels: int
    height: int
    width: int
    kernel_y: int
    kernel_x: int
    window: Window
    offset: Tensor
    mask: Tensor | None


class Gradients(NamedTuple):
    """In shares that are still to be added up."""

    offset: Tensor | None
    mask: Tensor | None
    weight: Tensor | None


def refusal(input: Tensor, offset: Tensor, weight: Tensor, *_: Tensor | None, **options: Any) -> str | None:
    return None if is_depthwise(input, weight) else "the kernels are depthwise"


def _by_channel(values: Tensor) -> Tensor:
    """A weight or a bias as fp32, taps×C, in aligned memory of its own."""
    return values.reshape(len(values), -1).t().to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _at_most_fp32(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float64 else x


def _deformation(input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, window: Window) -> Deformation:
    (_, channels, height, width), (_, _, kernel_y, kernel_x) = input.shape, weight.shape
    offset, mask = _at_most_fp32(offset), None if mask is None else _at_most_fp32(mask)
    return Deformation(current_stream(), channels, height, width, kernel_y, kernel_x, window, offset, mask)


def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: Sequence[int]
) -> list[Tensor]:
    output = empty_pixels(input, *input.shape[:2], *offset.shape[2:])
    deformation = _deformation(input, offset, weight, mask, flatten(**window))
    native.deform_forward(
        deformation=deformation,
        input=pitched(input)[0],
        weight=_by_channel(weight),
        bias=None if bias is None else _by_channel(bias),
        result=output,
    )
    return [output]


def _input_grad(deformation: Deformation, input: Tensor, filters: Tensor, grad: Tensor, groups: int) -> Tensor:
    n, _, height, width = input.shape
    counts = input.new_zeros(n * groups * (height + 1) * (width + 1) + 1, dtype=torch.int64)
    samples = counts.new_empty(deformation.offset.numel() // 2)
    repeatable = must_be_repeatable("deform_conv2d's input gradient")
    native.deform_count(deformation=deformation, counts=counts, cells=samples if repeatable else None)
    starts = counts.cumsum(0)
    if repeatable:
        samples = samples.argsort(stable=True)
    else:
        native.deform_place(deformation=deformation, counts=counts, starts=starts, order=samples)
    input_grad = empty_pixels(input, *input.shape)
    native.deform_gather(
        deformation=deformation, weight=filters, grad_output=grad, starts=starts, order=samples, grad_input=input_grad
    )
    return input_grad


def _chunked_like(values: Tensor, chunks: int) -> Tensor:
    """Room for a gradient, or for one fp32 share of it from each chunk of an offset group's channels."""
    if chunks == 1:
        return torch.empty_like(values)
    return values.new_empty(chunks * len(values), *values.shape[1:], dtype=torch.float32)


def backward(
    grad: Tensor,
    extras: Sequence[Tensor],
    needs: Sequence[bool],
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    **window: Sequence[int],
) -> list[Tensor | None]:
    needs_input, needs_offset, needs_weight, needs_bias, needs_mask = needs
    deformation = _deformation(input, offset, weight, mask, flatten(**window))
    grad, filters = pitched(grad.to(input.dtype))[0], _by_channel(weight)
    groups = offset.shape[1] // (2 * len(filters))
    offset_grad = mask_grad = weight_grad = None
    if needs_offset or needs_mask or needs_weight:
        image = pitched(input)[0]
        chunks = native.deform_chunks(input=image, grad_output=grad, groups=groups)
        shares = Gradients(
            offset=_chunked_like(deformation.offset, chunks) if needs_offset else None,
            mask=_chunked_like(deformation.mask, chunks) if deformation.mask is not None and needs_mask else None,
            weight=filters.new_empty(native.deform_runs(grad_output=grad), *filters.shape) if needs_weight else None,
        )
        native.deform_backward(deformation=deformation, input=image, weight=filters, grad_output=grad, grads=shares)
        offset_grad, mask_grad = (
            t if t is None or chunks == 1 else t.unflatten(0, (chunks, -1)).sum(0) for t in (shares.offset, shares.mask)
        )
        weight_grad = None if shares.weight is None else shares.weight.sum(0).t().reshape(weight.shape)
    input_grad = _input_grad(deformation, input, filters, grad, groups) if needs_input else None
    bias_grad = grad.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None
    return [input_grad, offset_grad, weight_grad, bias_grad, mask_grad]
