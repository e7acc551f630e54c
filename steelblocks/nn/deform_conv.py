"""torchvision's `DeformConv2d` on our kernels."""

import functools
import math
import sys
from typing import TypeVar

import torch
from torch import Tensor, nn

from steelblocks.ops.deform_conv import deform_conv2d
from steelblocks.ops.window import IntPair, pair

Model = TypeVar("Model", bound=nn.Module)


class DeformConv2d(nn.Module):
    """`deform_conv2d` as a module, with torchvision's arguments, state-dict keys and initialisation."""

    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntPair,
        stride: IntPair = 1,
        padding: IntPair = 0,
        dilation: IntPair = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels {in_channels} and out_channels {out_channels}, got {groups}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = tuple(pair("kernel_size", kernel_size, 1))
        self.stride = tuple(pair("stride", stride, 1))
        self.padding = tuple(pair("padding", padding, 0))
        self.dilation = tuple(pair("dilation", dilation, 1))
        empty = functools.partial(torch.empty, device=device, dtype=dtype)
        self.weight = nn.Parameter(empty(out_channels, in_channels // groups, *self.kernel_size))
        self.register_parameter("bias", nn.Parameter(empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform in ±1/√fan-in, as for `nn.Conv2d`."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        settings = (
            f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", "padding", "dilation", "groups")
        )
        return f"{self.in_channels}, {self.out_channels}, {', '.join(settings)}, bias={self.bias is not None}"


def accelerate(model: Model) -> Model:
    """Turns each `torchvision.ops.DeformConv2d` in `model` into ours, in place, and returns the model.

    The modules keep their identity, so parameters, optimiser state and hooks stay as they are. Subclasses, which may
    compute something else, are left alone.
    """
    if "torchvision.ops" in sys.modules:  # otherwise no such module can exist
        for module in model.modules():
            if type(module) is sys.modules["torchvision.ops"].DeformConv2d:
                module.__class__ = DeformConv2d
    return model
