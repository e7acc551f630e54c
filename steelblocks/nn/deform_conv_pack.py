"""Deformable layers that predict their own offsets, with the interface of mmcv's classes of these names."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks import _torch
from steelblocks.nn.block import Device, start_at
from steelblocks.nn.conv import convolve
from steelblocks.nn.deform_conv import DeformConv2d
from steelblocks.ops.reformat import via_channels_last
from steelblocks.ops.window import IntPair
from steelblocks.tracing import fx_leaf


class _Pack(DeformConv2d):
    """What both share: `conv_offset`, and the other names that it has in checkpoints."""

    transposed, output_padding = False, (0,)  # code that wraps any convolution reads these

    def _add_offsets(self, maps_per_tap: int, deform_groups: int) -> None:
        if deform_groups < 1 or self.in_channels % deform_groups:
            raise ValueError(f"deform_groups must divide in_channels {self.in_channels}, got {deform_groups}")
        self.deform_groups = deform_groups
        maps = maps_per_tap * deform_groups * math.prod(self.kernel_size)
        window: Any = self.kernel_size, self.stride, self.padding, self.dilation
        factory: dict[str, Any] = {"device": self.weight.device, "dtype": self.weight.dtype}
        self.conv_offset = nn.Conv2d(self.in_channels, maps, *window, **factory)
        start_at(self.conv_offset, weight=0, bias=0)

    def init_offset(self) -> None:
        """Puts every tap on the regular grid."""
        for parameter in self.conv_offset.parameters() if hasattr(self, "conv_offset") else ():
            nn.init.zeros_(parameter)

    def _deform(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """Under autocast the result has the dtype of a convolution's, which the offsets show."""
        return DeformConv2d.forward(self, x.to(offset.dtype), offset, mask)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """`conv_offset` is `conv_offset_mask` in CenterNet's DCNv2. In old mmcv, that of `conv2` is `conv2_offset`."""
        unexpected_keys = args[3]
        for name in ("weight", "bias"):
            own, beside = f"{prefix}conv_offset.{name}", f"{prefix[:-1]}_offset.{name}"
            for other in (f"{prefix}conv_offset_mask.{name}", beside):
                if own not in state_dict and other in state_dict:
                    state_dict[own] = state_dict.pop(other)
            if own not in state_dict and beside in (whole := _torch.state_dict_being_loaded()):
                state_dict[own] = whole[beside]
                unexpected_keys[:] = [key for key in unexpected_keys if key != beside]
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, deform_groups={self.deform_groups}"


class DeformConv2dPack(_Pack):
    """DCNv1, called like a convolution: deform_conv2d(x, conv_offset(x), weight). The offsets start at zero.

    Args:
        deform_groups: The groups of input channels that have offsets of their own. Once `deformable_groups`.
        bias: Must be False, as in mmcv.
        im2col_step: Has no effect, since there is no column buffer.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        im2col_step: int = 32,
        *,
        deformable_groups: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if bias:
            raise ValueError("DeformConv2dPack has no bias; ModulatedDeformConv2dPack and DeformConv2d may have one")
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, False, device, dtype
        )
        self.im2col_step = im2col_step
        self._add_offsets(2, deform_groups if deformable_groups is None else deformable_groups)

    def reset_parameters(self) -> None:
        """He's uniform weights for a ReLU."""
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")
        self.init_offset()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if (node := fx_leaf(DeformConv2dPack, self, x)) is not None:
            return node
        return via_channels_last(self._run, x, None)

    def _run(self, x: Tensor, _skip: Tensor | None) -> Tensor:
        return self._deform(x, convolve(self.conv_offset, x))


class ModulatedDeformConv2dPack(_Pack):
    """DCNv2, called like a convolution. The last third of `conv_offset`'s maps is the mask, before its sigmoid.

    Args:
        deform_groups: The groups of input channels that have offsets and masks of their own. Once `deformable_groups`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
        *,
        deformable_groups: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, device, dtype)
        self._add_offsets(3, deform_groups if deformable_groups is None else deformable_groups)

    def reset_parameters(self) -> None:
        """Weights uniform in ±1/√(input channels × taps), whatever the groups, and a bias of zero."""
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        self.init_offset()

    def init_weights(self) -> None:
        """mmcv's name for `reset_parameters`, which its models call on every child."""
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if (node := fx_leaf(ModulatedDeformConv2dPack, self, x)) is not None:
            return node
        return via_channels_last(self._run, x, None)

    def _run(self, x: Tensor, _skip: Tensor | None) -> Tensor:
        masks = self.deform_groups * self.kernel_size[0] * self.kernel_size[1]
        offset, logits = convolve(self.conv_offset, x).split([2 * masks, masks], 1)
        return self._deform(x, offset, logits.sigmoid())
