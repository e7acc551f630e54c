"""The ways in which other people's models reach torchvision's deformable convolution."""

import abc
import functools
import types

import torch
import torchvision
import torchvision.ops as tv
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import deform_conv2d
from torchvision.ops import deform_conv2d as dcn

from tests.plain import deformable_helpers as helpers


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.conv = nn.Conv2d(4, 18, 3, padding=1), nn.Conv2d(4, 4, 3)

    def arguments(self, x):
        return x, self.offset(x), self.conv.weight, self.conv.bias, 1, 1


class ModuleAttribute(Base):
    def forward(self, x):
        mask = self.offset(x)[:, :9].sigmoid()
        return torchvision.ops.deform_conv2d(*self.arguments(x), mask=mask)


class FromImport(Base):
    def forward(self, x):
        return (
            deform_conv2d(input=x, offset=self.offset(x), weight=self.conv.weight * 2, padding=1)
            + self.conv.bias[:, None, None]
        )


class Alias(Base):
    def forward(self, x):
        return dcn(*self.arguments(x))


class Helper(Base):
    def forward(self, x):
        return helpers.deform(*self.arguments(x))


class HelperObject(Base):
    def __init__(self):
        super().__init__()
        self.sampler = helpers.Sampler()

    def forward(self, x):
        return self.sampler(*self.arguments(x))


class LocalImport(Base):
    def forward(self, x):
        from tests.plain.deformable_helpers import deform

        return deform(*self.arguments(x))


class Stored(Base):
    def __init__(self):
        super().__init__()
        self.run = functools.partial(deform_conv2d, dilation=1)

    def forward(self, x):
        return self.run(*self.arguments(x))


class Table(Base):
    kind = "deformable"

    def forward(self, x):
        return helpers.TABLE[self.kind](*self.arguments(x))


class ByName(Base):
    name = "deform_conv2d"

    def forward(self, x):
        return getattr(tv, self.name)(*self.arguments(x))


class Operator(Base):
    def forward(self, x):
        tensors = x, self.conv.weight, self.offset(x), x.new_zeros(x.shape[0], 1), self.conv.bias
        return torch.ops.torchvision.deform_conv2d(*tensors, 1, 1, 1, 1, 1, 1, 1, 1, False)


OVERLOAD = torch.ops.torchvision.deform_conv2d.default


class Overload(Base):
    def forward(self, x):
        tensors = x, self.conv.weight, self.offset(x), x.new_zeros(x.shape[0], 1), self.conv.bias
        return OVERLOAD(*tensors, 1, 1, 1, 1, 1, 1, groups=1, offset_groups=1, use_mask=False)


class Decorated(Base, abc.ABC):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return self.sample(*self.arguments(x.float()))

    @staticmethod
    def sample(*args):
        return dcn(*args)


class Inherited(Alias):
    def forward(self, x):
        return super().forward(x).view(x.shape[0], -1, 1, 1)


class Unregistered(Base):
    def __init__(self):
        super().__init__()
        self.hidden = [Alias()]

    def forward(self, x):
        return self.hidden[0](self.offset(x)[:, :4] + self.conv.weight.sum() + self.conv.bias.sum())


class Checkpointed(Base):
    def forward(self, x):
        return checkpoint(lambda x: dcn(*self.arguments(x)).tanh(), x, use_reentrant=False)


class Patched(Base):
    def __init__(self):
        super().__init__()
        self.forward = types.MethodType(Alias.forward, self)


class Subclass(torchvision.ops.DeformConv2d):
    def __init__(self):
        super().__init__(4, 6, 3, 2, (2, 1), (2, 1), groups=2)
        self.offset = nn.Conv2d(4, 54, 3, 2, (2, 1), (2, 1))

    def forward(self, x):
        maps = self.offset(x)
        return super().forward(x, maps[:, :36], maps[:, 36:].sigmoid())


class AsksTheClass(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset, self.layer = nn.Conv2d(4, 18, 3, padding=1), tv.DeformConv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.layer(x, self.offset(x)) if isinstance(self.layer, tv.DeformConv2d) else x


STYLES = [
    *(ModuleAttribute, FromImport, Alias, Helper, HelperObject, LocalImport, Stored, Table, ByName, Operator),
    *(Overload, Decorated, Inherited, Unregistered, Checkpointed, Patched, Subclass, AsksTheClass),
]
