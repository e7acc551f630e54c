"""Deformable convolution (DCNv1 and, with a mask, DCNv2) with torchvision's interface."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops import deform_conv_onnx
from steelblocks.ops.operation import Operation
from steelblocks.ops.window import LIMIT, IntPair, flatten, output_shape, pair, tap_positions
from steelblocks.tracing import fx_call, is_exporting, target_opset, untraced


def _coordinates(shift: Tensor, grid: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The lower neighbour's index in a map with a border of two zeros, and the distance from it."""
    position = (grid + shift).clamp(-2, size)  # beyond these, both neighbours are zeros
    lower = position.detach().floor()
    return torch.where(lower == lower, lower, 0.0).long() + 2, position - lower  # OpenCV 4 has no IsNaN


def reference(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Tensor]:
    n, channels, height, width = input.shape
    out_channels, group_channels, rows, columns = weight.shape
    _, offset_channels, out_height, out_width = offset.shape
    taps, pixels = rows * columns, out_height * out_width
    groups, offset_groups = channels // group_channels, offset_channels // (2 * taps)
    exact = torch.promote_types(input.dtype, torch.float32)

    shift = offset.to(exact).reshape(n, offset_groups, rows, columns, 2, out_height, out_width)
    grid_y = tap_positions(rows, out_height, stride[0], padding[0], dilation[0], shift)[:, None, :, None]
    grid_x = tap_positions(columns, out_width, stride[1], padding[1], dilation[1], shift)[:, None, :]
    top, down = _coordinates(shift[:, :, :, :, 0], grid_y, height)
    left, right = _coordinates(shift[:, :, :, :, 1], grid_x, width)
    points = (n, offset_groups, 1, taps * pixels)
    index, down, right = (top * (width + 4) + left).reshape(points), down.reshape(points), right.reshape(points)
    bordered = F.pad(input.to(exact), (2, 2, 2, 2))
    bordered = bordered.reshape(n, offset_groups, channels // offset_groups, (height + 4) * (width + 4))

    def corner(step: int) -> Tensor:
        return bordered.gather(3, (index + step).expand(-1, -1, channels // offset_groups, -1))

    upper = corner(0) * (1 - right) + corner(1) * right
    lower = corner(width + 4) * (1 - right) + corner(width + 5) * right
    samples = upper * (1 - down) + lower * down
    if mask is not None:
        samples = samples * mask.to(exact).reshape(points)
    filters = weight.to(exact).reshape(groups, out_channels // groups, group_channels * taps)
    lowered = torch.is_autocast_enabled("cpu" if input.is_cpu else "cuda")
    with torch.autocast("cpu" if input.is_cpu else "cuda", enabled=False) if lowered else contextlib.nullcontext():
        result = filters @ samples.reshape(n, groups, group_channels * taps, pixels)
    result = result.reshape(n, out_channels, out_height, out_width)
    if bias is not None:
        result = result + bias.to(exact)[:, None, None]
    return [result.to(input.dtype)]


def _outputs(input: Tensor, offset: Tensor, weight: Tensor, *_: Tensor | None, **options: Any) -> list[Tensor]:
    return [empty_map(input, input.shape[0], weight.shape[0], *offset.shape[2:])]


def _flops(input: Tensor, offset: Tensor, weight: Tensor, *_: Tensor | None, **options: Any) -> int:
    """The products with the weights, as for an ordinary convolution, and four for each bilinear sample."""
    pixels = offset.shape[0] * offset.shape[2] * offset.shape[3]
    return 2 * pixels * (weight.numel() + 4 * input.shape[1] * weight.shape[2] * weight.shape[3])


operation = Operation("deform_conv", "int[] stride, int[] padding, int[] dilation", reference, _outputs, flops=_flops)


def _check(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, **window: list[int]
) -> None:
    for name, tensor in (("input", input), ("offset", offset), ("weight", weight), ("bias", bias), ("mask", mask)):
        if tensor is None:
            continue
        if tensor.dim() != (rank := 1 if name == "bias" else 4):
            raise ValueError(f"{name} must have {rank} dimensions, got shape {tuple(tensor.shape)}")
        if not tensor.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
        if tensor.device != input.device:
            raise ValueError(f"{name} must be on the input's device, {input.device}, got {tensor.device}")
    n, channels, height, width = input.shape
    out_channels, group_channels, rows, columns = weight.shape
    if weight.numel() == 0 or channels == 0:
        raise ValueError(f"expected at least 1 channel and 1 tap, got {channels} and weight {tuple(weight.shape)}")
    if channels % group_channels:
        raise ValueError(f"the input's {channels} channels must be a multiple of weight.shape[1], {group_channels}")
    if out_channels % (groups := channels // group_channels):
        raise ValueError(f"the {out_channels} output channels must be a multiple of the {groups} weight groups")
    padded = height + 2 * window["padding"][0], width + 2 * window["padding"][1]
    if not is_exporting() and (padded[0] > LIMIT or padded[1] > LIMIT):  # a dynamic size must stay unbounded
        raise ValueError(f"a side of the padded input may be {LIMIT} at most, got {height}×{width} and its padding")
    size = output_shape(input.shape, weight.shape, flatten(**window))[2:]
    if size[0] < 1 or size[1] < 1:
        raise ValueError(
            f"expected an output of at least 1×1, but the {height}×{width} input gives {size[0]}×{size[1]}"
        )
    taps = rows * columns
    offset_groups = offset.shape[1] // (2 * taps)
    if offset_groups == 0 or offset.shape[1] % (2 * taps):
        raise ValueError(f"offset must have a multiple of {2 * taps} channels (2 for each tap), got {offset.shape[1]}")
    if channels % offset_groups:
        raise ValueError(f"the input's {channels} channels must be a multiple of the {offset_groups} offset groups")
    for name, tensor, shape in (
        ("offset", offset, (n, 2 * offset_groups * taps, *size)),
        ("mask", mask, (n, offset_groups * taps, *size)),
        ("bias", bias, (out_channels,)),
    ):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution whose taps are moved by `offset` and sampled bilinearly, as `torchvision.ops.deform_conv2d`.

    Args:
        input: N×C×H×W. The result has its dtype, under autocast too, and its memory format.
        offset: N×2GK×Ho×Wo, for G offset groups and K taps: dy and then dx of each tap, in pixels.
        weight: O×(C/groups)×kh×kw.
        bias: O values.
        mask: N×GK×Ho×Wo, a factor on each sample.
    """
    if (node := fx_call(deform_conv2d, input, offset, weight, bias, stride, padding, dilation, mask)) is not None:
        return node
    window: dict[str, Any] = {
        "stride": pair("stride", stride, 1),
        "padding": pair("padding", padding, 0),
        "dilation": pair("dilation", dilation, 1),
    }
    untraced(_check, input, offset, weight, bias, mask, **window)
    if (opset := target_opset()) >= deform_conv_onnx.GRID_SAMPLE_OPSET:
        return deform_conv_onnx.for_onnx(opset, input, offset, weight, bias, mask, **window)
    return operation(input, offset, weight, bias, mask, **window)[0]
