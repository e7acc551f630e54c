"""Deformable convolution in ONNX: DeformConv from opset 19, GridSample from 16, and the reference's gathers below."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.ops.window import tap_positions
from steelblocks.tracing import untraced

GRID_SAMPLE_OPSET, DEFORM_CONV_OPSET = 16, 19


class _Request(threading.local):
    portable = False


_request = _Request()


@contextmanager
def portable_onnx() -> Iterator[None]:
    """Keeps DeformConv, which many runtimes lack, out of this thread's ONNX exports at every opset."""
    previous, _request.portable = _request.portable, True
    try:
        yield
    finally:
        _request.portable = previous


def _fixed_sizes(input: Tensor, offset: Tensor, weight: Tensor) -> tuple[int, int, int, int, int]:
    """Output channels, the kernel's rows and columns, weight groups and offset groups."""
    out_channels, group_channels, rows, columns = map(int, weight.shape)
    groups, offset_groups = int(input.shape[1]) // group_channels, int(offset.shape[1]) // (2 * rows * columns)
    return out_channels, rows, columns, groups, offset_groups


def _grid_sample_form(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Samples every tap into a map of its own, and sums them with a 1×1 convolution."""
    n, channels, height, width = input.shape
    out_channels, rows, columns, groups, offset_groups = untraced(_fixed_sizes, input, offset, weight)
    _, _, out_height, out_width = offset.shape
    exact = torch.promote_types(input.dtype, torch.float32)
    shift = offset.to(exact).reshape(n * offset_groups, rows, columns, 2, out_height, out_width)
    grid_y = tap_positions(rows, out_height, stride[0], padding[0], dilation[0], shift)[:, None, :, None]
    grid_x = tap_positions(columns, out_width, stride[1], padding[1], dilation[1], shift)[:, None, :]
    # GridSample's -1 and 1 are the map's outer edges. At ±3 all four neighbours are outside even a 1-pixel map.
    y = (2 * (shift[:, :, :, 0] + grid_y) + 1) / height - 1
    x = (2 * (shift[:, :, :, 1] + grid_x) + 1) / width - 1
    points = torch.stack([x, y], 5).clamp(-3, 3).reshape(n * offset_groups, rows * columns * out_height, out_width, 2)
    maps = input.to(exact).reshape(n * offset_groups, channels // offset_groups, height, width)
    samples = F.grid_sample(maps, points, align_corners=False)
    if mask is not None:
        samples = samples * mask.to(exact).reshape(n * offset_groups, 1, rows * columns * out_height, out_width)
    samples = samples.reshape(n, channels * rows * columns, out_height, out_width)
    filters = weight.to(exact).reshape(out_channels, -1, 1, 1)
    return F.conv2d(samples, filters, None if bias is None else bias.to(exact), groups=groups).to(input.dtype)


class _TracedDeformConv(torch.autograd.Function):
    """A DeformConv node, for the TorchScript exporter."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Tensor], attributes: dict[str, Any], *inputs: Tensor) -> Tensor:
        return untraced(compute).clone()  # the tracer refuses an output that it did not see made, if it has a gradient

    @staticmethod
    def symbolic(graph: Any, compute: Any, attributes: dict[str, Any], *inputs: Any) -> Any:
        integers = {f"{name}_i": value for name, value in attributes.items()}
        return graph.op("DeformConv", *inputs, **integers)


def for_onnx(
    opset: int,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    """`deform_conv2d` on checked arguments, in the form that an opset from 16 on calls for."""
    portable = partial(_grid_sample_form, input, offset, weight, bias, mask, stride, padding, dilation)
    one_dtype = all(t is None or t.dtype == input.dtype for t in (offset, weight, bias, mask))  # as DeformConv demands
    if opset < DEFORM_CONV_OPSET or _request.portable or not one_dtype:
        return portable()
    out_channels, rows, columns, groups, offset_groups = untraced(_fixed_sizes, input, offset, weight)
    attributes: dict[str, Any] = {
        "kernel_shape": [rows, columns],
        "strides": stride,
        "pads": padding * 2,
        "dilations": dilation,
        "group": groups,
        "offset_group": offset_groups,
    }
    if mask is not None and bias is None:
        bias = weight.new_zeros(out_channels)  # the mask's place in the list comes after it
    inputs = [t for t in (input, weight, offset, bias, mask) if t is not None]
    if torch.jit.is_tracing():
        return _TracedDeformConv.apply(portable, attributes, *inputs)
    shape = (input.shape[0], out_channels, *offset.shape[2:])
    return torch.onnx.ops.symbolic("DeformConv", inputs, attributes, dtype=input.dtype, shape=shape, version=opset)
