"""torchvision's `DeformConv2d` on our kernels."""

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.nn.block import Device
from steelblocks.ops.deform_conv import deform_conv2d
from steelblocks.ops.window import IntPair, pair


class DeformConv2d(nn.Module):
    """`deform_conv2d` as a module, with torchvision's arguments, state-dict keys and initialisation."""

    bias: Tensor | None
    was_torchvisions = False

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
        device: Device = None,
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

    @property
    def __class__(self) -> Any:
        """`isinstance` asks this after the type, so a model can go on telling such a layer by torchvision's class."""
        if type(self) is DeformConv2d and self.was_torchvisions and "torchvision.ops" in sys.modules:
            return _both()
        return type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle's usual way refuses an object whose `__class__` is not its type."""
        if self.was_torchvisions and "torchvision.ops" in sys.modules and self.__class__ is _both():
            return object.__new__, (DeformConv2d,), self.__getstate__()
        return super().__reduce_ex__(protocol)


@functools.cache
def _both() -> type:
    """A base of both kinds. Wrappers such as parametrizations derive their classes from it."""
    return type("DeformConv2d", (DeformConv2d, sys.modules["torchvision.ops"].DeformConv2d), {"__module__": __name__})


def take_over(module: Any) -> None:
    """Turns a `torchvision.ops.DeformConv2d` into ours."""
    module.__class__ = DeformConv2d
    module.was_torchvisions = True
