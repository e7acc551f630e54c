"""The layer table of YOLO11, with the places where the switches change it."""

import math
from functools import partial
from typing import NamedTuple

from torch import nn

from steelblocks.models.blocks import C2PSA, SPPF, Attention, C3k2, Concat, Upsample
from steelblocks.models.head import Detect
from steelblocks.models.switches import LWGA_MODES, Switches
from steelblocks.nn.conv import ConvBnAct
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.lwga import LWGA
from steelblocks.nn.sdep import SDEP
from steelblocks.nn.stem import SobelStem


class Scale(NamedTuple):
    units: int  # in every C3k2 and C2PSA
    multiplier: float
    cap: int
    deep: bool  # every C3k2 is deep

    def width(self, nominal: int) -> int:
        return math.ceil(min(nominal, self.cap) * self.multiplier / 8) * 8


SCALES = {
    "n": Scale(1, 0.25, 1024, False),
    "s": Scale(1, 0.50, 1024, False),
    "m": Scale(1, 1.00, 512, True),
    "l": Scale(2, 1.00, 512, True),
    "x": Scale(2, 1.50, 512, True),
}


class Layer(NamedTuple):
    module: nn.Module
    width: int  # of its output
    sources: tuple[int, ...] = ()  # the layers that it reads, if not just the one before


def build_layers(scale: Scale, switches: Switches, in_channels: int, num_classes: int) -> list[Layer]:
    """Widths are nominal. A layer has the same number in every detector."""
    table = _Table(scale, switches, in_channels)
    narrow, kernel_size = (2, switches.adaptation_kernel_size) if switches.adaptation else (1, 3)

    table.stem(64)  # 0
    table.downsample(128 // narrow)  # 1
    table.c3k2(256 // narrow, expansion=0.25, kernel_size=kernel_size)  # 2
    table.downsample(256 // narrow)  # 3
    table.c3k2(512 // narrow, expansion=0.25)  # 4: backbone P3
    table.downsample(512 // narrow)  # 5
    table.c3k2(512, deep=True)  # 6: backbone P4
    table.downsample(1024)  # 7
    if switches.adaptation and not switches.adaptation_keep_layer_8:
        table.identity()  # 8
    else:
        table.c3k2(1024, deep=True)  # 8
    table.sppf(1024)  # 9
    table.c2psa()  # 10: backbone P5

    table.upsample()  # 11
    table.concat(11, 6)  # 12
    table.c3k2(512)  # 13
    table.upsample()  # 14
    table.concat(14, 4, sdep=switches.sdep)  # 15
    table.c3k2(256)  # 16: output P3
    table.downsample(256)  # 17
    table.concat(17, 13)  # 18
    table.c3k2(512)  # 19: output P4
    table.downsample(512)  # 20
    table.concat(20, 10)  # 21
    table.c3k2(1024, deep=True)  # 22: output P5
    table.detect((16, 19, 22), num_classes)  # 23
    return table.layers


class _Table:
    """Each method appends one kind of layer, at the scale's real width and as the switches would have it."""

    def __init__(self, scale: Scale, switches: Switches, in_channels: int) -> None:
        self.scale, self.switches = scale, switches
        self.layers: list[Layer] = []
        self.width = in_channels  # of the latest output

    def add(self, module: nn.Module, width: int, sources: tuple[int, ...] = ()) -> None:
        self.layers.append(Layer(module, width, sources))
        self.width = width

    def identity(self) -> None:
        self.add(nn.Identity(), self.width)

    def stem(self, nominal: int) -> None:
        width, switches = self.scale.width(nominal), self.switches
        if not switches.stem:
            return self.downsample(nominal)
        module = SobelStem(
            self.width,
            width,
            edges=switches.stem_edges,
            fusion=switches.stem_fusion,
            eca=switches.stem_eca,
            strided=switches.stem_strided,
        )
        self.add(module, width)

    def downsample(self, nominal: int) -> None:
        width = self.scale.width(nominal)
        self.add(ConvBnAct(self.width, width, 3, stride=2), width)

    def upsample(self) -> None:
        self.add(Upsample(), self.width)

    def c3k2(self, nominal: int, deep: bool = False, expansion: float = 0.5, kernel_size: int = 3) -> None:
        width, number, switches = self.scale.width(nominal), len(self.layers), self.switches
        lwga = LWGA(width, LWGA_MODES[number]) if switches.lwga and number in switches.lwga_layers else None
        units, deep = self.scale.units, deep or self.scale.deep
        self.add(C3k2(self.width, width, units, deep, expansion, kernel_size, switches.repconv, lwga), width)

    def sppf(self, nominal: int) -> None:
        width = self.scale.width(nominal)
        self.add(SPPF(self.width, width), width)

    def c2psa(self) -> None:
        switches = self.switches
        dlka = partial(
            DLKA,
            kernel_sizes=switches.dlka_kernel_sizes,
            dilation=switches.dlka_dilation,
            gate=switches.dlka_gate,
            zero_offsets=switches.dlka_zero_offsets,
        )
        module = C2PSA(self.width, self.scale.units, dlka if switches.dlka else Attention, switches.dlka_outer_skip)
        self.add(module, self.width)

    def concat(self, main: int, lateral: int, sdep: bool = False) -> None:
        width = self.layers[lateral].width
        module = Concat(SDEP(width), replace=self.switches.sdep_mode == "replace") if sdep else Concat()
        copies = 2 if sdep and not module.replace else 1
        self.add(module, self.layers[main].width + copies * width, (main, lateral))

    def detect(self, sources: tuple[int, ...], num_classes: int) -> None:
        self.add(Detect([self.layers[source].width for source in sources], num_classes), 4 + num_classes, sources)
