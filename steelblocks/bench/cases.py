"""The table of benchmark cases, with the speed-up over each peer that a case is meant to reach."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

import steelblocks
from steelblocks.bench import probes

GPU_BATCH_SIZE = 32

# For each peer that a case is timed beside, the ratio of its time to ours that we aim for, if any. "plain" is the
# block in eager PyTorch on torchvision's deformable convolution, and "compiled" is torch.compile of that.
Targets = Mapping[str, float | None]


@dataclass(frozen=True, eq=False)
class Case:
    """One module on one shape of input.

    Attributes:
        mode: "inference" (evaluation mode), "deployed" (after `deploy`) or "training" (forward and backward).
        saved_target: How many times fewer bytes than the plain block autograd is meant to keep.
        input_grad: False where the input is an image, which takes no gradient.
        variant: Ends the name, where nothing else tells two cases apart.
    """

    label: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    mode: str = "inference"
    targets: Targets = field(default_factory=dict)
    saved_target: float | None = None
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


def _deformable_cases(gpu: bool) -> Iterator[Case]:
    # Speed-ups over torchvision: on a CPU in inference, in training and on contiguous input, then on a GPU in
    # inference and in training. Last, over ONNX Runtime.
    depthwise, dense = (100, 150, 60, 20, 10, 4), (12, 25, None, 5, 2, 1.5)
    for case, (inference, training, contiguous, on_gpu, gpu_training, runtime) in (
        (Case("deform_dw5", partial(_deformable, 128, 5, 1, 128), (1, 128, 40, 40)), depthwise),
        (Case("deform_dw7", partial(_deformable, 256, 7, 2, 256), (8, 256, 20, 20)), depthwise),
        (Case("deform_dense3", partial(_deformable, 64, 3, 1, 1), (1, 64, 80, 80)), dense),
    ):
        yield replace(case, targets={"plain": on_gpu} if gpu else {"plain": inference, "onnxruntime": runtime})
        yield replace(case, memory_format=torch.contiguous_format, targets={"plain": None if gpu else contiguous})
        yield replace(case, mode="training", targets={"plain": gpu_training if gpu else training})


def _block_cases(gpu: bool) -> Iterator[Case]:
    # Gains over the plain block: on a CPU in inference, in training and in saved memory; then on a GPU in inference,
    # and in training over the compiled block.
    dlka, lwga = (10, 20, None, 3, 2), (2.5, 2.5, 2.5, 3, 2)
    stem = 3, 6, 4, 3, 2
    for case, (inference, training, saved, gpu_inference, gpu_training) in (
        (Case("lwga_conv", lambda: steelblocks.LWGA(64, "conv"), (1, 64, 80, 80)), lwga),
        (Case("lwga_pooled", lambda: steelblocks.LWGA(128, "pooled"), (1, 128, 40, 40)), lwga),
        (Case("lwga_full", lambda: steelblocks.LWGA(256, "full"), (1, 256, 20, 20)), lwga),
        (Case("stem", lambda: steelblocks.SobelStem(3, 16), (1, 3, 640, 640), input_grad=False), stem),
        (Case("dlka", lambda: steelblocks.DLKA(128), (1, 128, 20, 20)), dlka),
    ):
        yield replace(case, targets={"plain": gpu_inference if gpu else inference})
        yield replace(case, memory_format=torch.contiguous_format, targets={"plain": None})
        yield replace(case, mode="deployed", targets={"plain": gpu_inference if gpu else inference})
        targets: Targets = {"plain": None, "compiled": gpu_training} if gpu else {"plain": training}
        yield replace(case.with_batch(4), mode="training", targets=targets, saved_target=None if gpu else saved)


def _unit_cases(gpu: bool) -> Iterator[Case]:
    """These are merged or folded for inference. On a GPU none may be slower than eager, even where the host is busy."""
    for case, (training, saved) in (
        (Case("repconv_64", lambda: steelblocks.RepConv(64, 64), (4, 64, 80, 80)), (1.25, 1.2)),
        (Case("repconv_16to8", lambda: steelblocks.RepConv(16, 8), (4, 16, 160, 160)), (1.25, 1.2)),
        (Case("convbnact", lambda: steelblocks.ConvBnAct(64, 64, 3), (4, 64, 80, 80)), (None, None)),
    ):
        yield replace(case.with_batch(1), mode="deployed", targets={"plain": 1 if gpu else None})
        targets: Targets = {"plain": 1, "compiled": 1.2} if gpu else {"plain": training}
        yield replace(case, mode="training", targets=targets, saved_target=None if gpu else saved)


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
    """Every block and operation, with the batch sizes and the targets for a kind of device."""
    gpu = device.type == "cuda"
    units = list(_unit_cases(gpu))
    table = [*units, *_operation_cases(), *_block_cases(gpu), *_deformable_cases(gpu)]
    if not gpu:
        return table
    small = [replace(case.with_batch(2), targets={"plain": 1}, variant="-batch2") for case in units]
    return [*small, *(case.with_batch(GPU_BATCH_SIZE) for case in table)]
