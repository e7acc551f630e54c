"""Deformable large-kernel attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.nn.block import Block, Device, start_at
from steelblocks.nn.conv import convolve
from steelblocks.nn.deform_conv import DeformConv2d
from steelblocks.ops.gate import gated_skip
from steelblocks.ops.reformat import in_format_of, to_channels_last
from steelblocks.tracing import fx_leaf


class DeformableStage(nn.Module):
    """A depthwise deformable convolution, and the dense convolution that predicts its offsets from the same input."""

    def __init__(self, channels: int, kernel_size: int, dilation: int, zero_offsets: bool, **factory: Any) -> None:
        super().__init__()
        padding = dilation * (kernel_size - 1) // 2
        self.offset = nn.Conv2d(
            channels, 2 * kernel_size**2, kernel_size, padding=padding, dilation=dilation, **factory
        )
        self.deform = DeformConv2d(
            channels, channels, kernel_size, 1, padding, dilation, groups=channels, bias=False, **factory
        )
        if zero_offsets:
            start_at(self.offset, weight=0, bias=0)

    def forward(self, x: Tensor) -> Tensor:
        return self.deform(x, convolve(self.offset, x))


class DLKA(Block):
    """With U = GELU(project_in(x)) and Z = far(near(U)): x + Z ⊙ σ(mix(Z)), or x + project_out(U ⊙ mix(Z)).

    Args:
        kernel_sizes: Of the two deformable stages; both odd.
        dilation: Of the second stage.
        gate: "sigmoid" for the first formula, "product" for the second.
        zero_offsets: Starts the offset convolutions at zero, not at PyTorch's default.
        identity_start: Starts the branch's last layer at zero, so that a fresh block returns its input.
    """

    def __init__(
        self,
        channels: int,
        kernel_sizes: Sequence[int] = (5, 7),
        dilation: int = 2,
        gate: str = "sigmoid",
        zero_offsets: bool = True,
        identity_start: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if gate not in ("sigmoid", "product"):
            raise ValueError(f"gate must be 'sigmoid' or 'product', got {gate!r}")
        if len(kernel_sizes) != 2 or any(size < 1 or size % 2 == 0 for size in kernel_sizes):
            raise ValueError(f"kernel_sizes must be two odd sizes, got {kernel_sizes}")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.project_in = nn.Conv2d(channels, channels, 1, **factory)
        self.near = DeformableStage(channels, kernel_sizes[0], 1, zero_offsets, **factory)
        self.far = DeformableStage(channels, kernel_sizes[1], dilation, zero_offsets, **factory)
        self.mix = nn.Conv2d(channels, channels, 1, **factory)
        self.project_out = nn.Conv2d(channels, channels, 1, **factory) if gate == "product" else None
        if identity_start and self.project_out is not None:
            start_at(self.project_out, weight=0, bias=0)
        elif identity_start:
            start_at(self.far.deform, weight=0)

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(DLKA, self, x)) is not None:
            return node
        skip = to_channels_last(x)
        features = convolve(self.project_in, skip, "gelu")
        context = self.far(self.near(features))
        mixed = convolve(self.mix, context)
        if self.project_out is None:
            return in_format_of(gated_skip(skip, context, mixed), x)
        return in_format_of(convolve(self.project_out, features * mixed, skip=skip), x)
