"""Depthwise deformable convolution in CUDA C++."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.cuda import current_stream, native
from steelblocks.determinism import must_be_repeatable
from steelblocks.layout import empty_pixels, pitched


def _by_channel(values: Tensor) -> Tensor:
    """A weight or a bias as fp32, taps×C, in aligned memory of its own."""
    return values.reshape(len(values), -1).t().to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _sampling(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[Any, ...]:
    """The arguments that every kernel starts with."""
    maps = [t.float() if t is not None and t.dtype == torch.float64 else t for t in (offset, mask)]
    return (*current_stream(), *input.shape[1:], *weight.shape[2:], *stride, *padding, *dilation, *maps)


def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: Sequence[int]
) -> list[Tensor]:
    output = empty_pixels(input, *input.shape[:2], *offset.shape[2:])
    sampling = _sampling(input, offset, weight, mask, **window)
    native.deform_forward(
        *sampling, pitched(input)[0], _by_channel(weight), None if bias is None else _by_channel(bias), output
    )
    return [output]


def _input_grad(sampling: tuple[Any, ...], input: Tensor, filters: Tensor, grad: Tensor, groups: int) -> Tensor:
    n, _, height, width = input.shape
    counts = input.new_zeros(n * groups * (height + 1) * (width + 1) + 1, dtype=torch.int64)
    samples = counts.new_empty(sampling[-2].numel() // 2)
    repeatable = must_be_repeatable("deform_conv2d's input gradient")
    native.deform_count(*sampling, counts, samples if repeatable else None)
    starts = counts.cumsum(0)
    if repeatable:
        samples = samples.argsort(stable=True)
    else:
        native.deform_place(*sampling, counts, starts, samples)
    input_grad = empty_pixels(input, *input.shape)
    native.deform_gather(*sampling, filters, grad, starts, samples, input_grad)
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
    sampling = _sampling(input, offset, weight, mask, **window)
    grad, filters = pitched(grad.to(input.dtype))[0], _by_channel(weight)
    groups = offset.shape[1] // (2 * len(filters))
    offset_grad = mask_grad = weight_grad = None
    if needs_offset or needs_mask or needs_weight:
        image = pitched(input)[0]
        chunks = native.deform_chunks(image, grad, groups)
        shares = [
            _chunked_like(values, chunks) if needed else None
            for values, needed in zip(sampling[-2:], (needs_offset, needs_mask), strict=True)
        ]
        runs = filters.new_empty(native.deform_runs(grad), *filters.shape) if needs_weight else None
        native.deform_backward(*sampling, image, filters, grad, *shares, runs)
        offset_grad, mask_grad = (
            t if t is None or chunks == 1 else t.unflatten(0, (chunks, -1)).sum(0) for t in shares
        )
        weight_grad = None if runs is None else runs.sum(0).t().reshape(weight.shape)
    input_grad = _input_grad(sampling, input, filters, grad, groups) if needs_input else None
    bias_grad = grad.sum((0, 2, 3), dtype=torch.float32) if needs_bias else None
    return [input_grad, offset_grad, weight_grad, bias_grad, mask_grad]
