"""The table of cases that `steelblocks bench` checks and times."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

import steelblocks
from steelblocks.bench import probes

GPU_BATCH_SIZE = 32


@dataclass(frozen=True, eq=False)
class Case:
    """One module on one shape of input.

    Attributes:
        mode: "inference" (evaluation mode), "deployed" (after `deploy`) or "training" (forward and backward).
        input_grad: False where the input is an image, which takes no gradient.
        variant: Ends the name, where nothing else tells two cases apart.
    """

    label: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    mode: str = "inference"
    memory_format: torch.memory_format = torch.channels_last
    input_grad: bool = True
    variant: str = ""

    @property
    def name(self) -> str:
        layout = "-contiguous" if self.memory_format == torch.contiguous_format else ""
        return f"{self.label}-{self.mode}{layout}{self.variant}"

    @property
    def training(self) -> bool:
        return self.mode == "training"

    def with_batch(self, size: int) -> "Case":
        return replace(self, shape=(size, *self.shape[1:]))


def _deformable(channels: int, kernel_size: int, dilation: int, groups: int) -> nn.Module:
    padding = dilation * (kernel_size - 1) // 2
    return steelblocks.DeformConv2d(channels, channels, kernel_size, 1, padding, dilation, groups, bias=False)


def _deformable_cases() -> Iterator[Case]:
    for case in (
        Case("deform_dw5", partial(_deformable, 128, 5, 1, 128), (1, 128, 40, 40)),
        Case("deform_dw7", partial(_deformable, 256, 7, 2, 256), (8, 256, 20, 20)),
        Case("deform_dense3", partial(_deformable, 64, 3, 1, 1), (1, 64, 80, 80)),
    ):
        yield case
        yield replace(case, memory_format=torch.contiguous_format)
        yield replace(case, mode="training")


def _block_cases() -> Iterator[Case]:
    for case in (
        Case("lwga_conv", lambda: steelblocks.LWGA(64, "conv"), (1, 64, 80, 80)),
        Case("lwga_pooled", lambda: steelblocks.LWGA(128, "pooled"), (1, 128, 40, 40)),
        Case("lwga_full", lambda: steelblocks.LWGA(256, "full"), (1, 256, 20, 20)),
        Case("stem", lambda: steelblocks.SobelStem(3, 16), (1, 3, 640, 640), input_grad=False),
        Case("dlka", lambda: steelblocks.DLKA(128), (1, 128, 20, 20)),
    ):
        yield case
        yield replace(case, memory_format=torch.contiguous_format)
        yield replace(case, mode="deployed")
        yield replace(case.with_batch(4), mode="training")


def _unit_cases() -> Iterator[Case]:
    """These are merged or folded for inference."""
    for case in (
        Case("repconv_64", lambda: steelblocks.RepConv(64, 64), (4, 64, 80, 80)),
        Case("repconv_16to8", lambda: steelblocks.RepConv(16, 8), (4, 16, 160, 160)),
        Case("convbnact", lambda: steelblocks.ConvBnAct(64, 64, 3), (4, 64, 80, 80)),
    ):
        yield replace(case.with_batch(1), mode="deployed")
        yield replace(case, mode="training")


def _operation_cases() -> Iterator[Case]:
    """The kernels that none of the blocks above is sure to launch."""
    for mode in ("inference", "training"):
        yield Case("eca", lambda: steelblocks.ECA(64), (1, 64, 80, 80), mode)
    yield Case("conv_dense", lambda: probes.Convolution(32), (1, 32, 80, 80))
    yield Case("conv_depthwise", lambda: probes.Convolution(64, groups=64), (1, 64, 80, 80))
    yield Case("conv_grouped", lambda: probes.Convolution(64, groups=2), (1, 64, 80, 80))
    yield Case("joined_conv", lambda: probes.JoinedConvolution(128), (1, 128, 40, 40))
    yield Case("pool_pyramid", probes.PoolPyramid, (1, 128, 20, 20))
    yield Case("head_attention", probes.HeadAttention, (1, 256, 20, 20))
    yield Case("decode", probes.Decode, (1, 70, 80, 80))
    yield Case("deform_wide", partial(_deformable, 512, 3, 1, 512), (1, 512, 10, 10), "training")


def cases(device: torch.device) -> list[Case]:
    """Every block and operation, with the batch sizes for a kind of device."""
    units = list(_unit_cases())
    table = [*units, *_operation_cases(), *_block_cases(), *_deformable_cases()]
    if device.type != "cuda":
        return table
    small = [replace(case.with_batch(2), variant="-batch2") for case in units]
    return [*small, *(case.with_batch(GPU_BATCH_SIZE) for case in table)]
