"""The table of benchmark cases, with the speed-up over each peer that a case is meant to reach."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import nn

import steelblocks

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
    """

    label: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    mode: str = "inference"
    targets: Targets = field(default_factory=dict)
    saved_target: float | None = None
    memory_format: torch.memory_format = torch.channels_last
    input_grad: bool = True

    @property
    def name(self) -> str:
        layout = "-contiguous" if self.memory_format == torch.contiguous_format else ""
        return f"{self.label}-{self.mode}{layout}"

    @property
    def training(self) -> bool:
        return self.mode == "training"

    def with_batch(self, size: int) -> "Case":
        return replace(self, shape=(size, *self.shape[1:]))


def _deformable(channels: int, kernel_size: int, dilation: int, groups: int) -> nn.Module:
    padding = dilation * (kernel_size - 1) // 2
    return steelblocks.DeformConv2d(channels, channels, kernel_size, 1, padding, dilation, groups, bias=False)


def _deformable_cases(gpu: bool) -> Iterator[Case]:
    # Speed-ups over torchvision: on a CPU in inference, in training and on contiguous input, then on a GPU. Last,
    # over ONNX Runtime.
    depthwise, dense = (100, 150, 60, 10, 4), (12, 25, None, 2, 1.5)
    for case, (inference, training, contiguous, on_gpu, runtime) in (
        (Case("deform_dw5", partial(_deformable, 128, 5, 1, 128), (1, 128, 40, 40)), depthwise),
        (Case("deform_dw7", partial(_deformable, 256, 7, 2, 256), (8, 256, 20, 20)), depthwise),
        (Case("deform_dense3", partial(_deformable, 64, 3, 1, 1), (1, 64, 80, 80)), dense),
    ):
        yield replace(case, targets={"plain": on_gpu} if gpu else {"plain": inference, "onnxruntime": runtime})
        yield replace(case, memory_format=torch.contiguous_format, targets={"plain": None if gpu else contiguous})
        yield replace(case, mode="training", targets={"plain": on_gpu if gpu else training})


def _block_cases(gpu: bool) -> Iterator[Case]:
    # Gains over the plain block: on a CPU in inference, in training and in saved memory; then on a GPU in inference,
    # and in training over the compiled block.
    dlka, lwga = (10, 20, None, 3, 2), (2.5, 2.5, 2.5, 3, 2)
    stem, repconv = (3, 6, 4, 3, 2), (None, 1.25, 1.2, None, 1.2)
    for case, (inference, training, saved, gpu_inference, gpu_training) in (
        (Case("dlka", lambda: steelblocks.DLKA(128), (1, 128, 20, 20)), dlka),
        (Case("lwga_conv", lambda: steelblocks.LWGA(64, "conv"), (1, 64, 80, 80)), lwga),
        (Case("lwga_pooled", lambda: steelblocks.LWGA(128, "pooled"), (1, 128, 40, 40)), lwga),
        (Case("lwga_full", lambda: steelblocks.LWGA(256, "full"), (1, 256, 20, 20)), lwga),
        (Case("stem", lambda: steelblocks.SobelStem(3, 16), (1, 3, 640, 640), input_grad=False), stem),
        (Case("repconv_64", lambda: steelblocks.RepConv(64, 64), (1, 64, 80, 80)), repconv),
        (Case("repconv_16to8", lambda: steelblocks.RepConv(16, 8), (1, 16, 160, 160)), repconv),
    ):
        if inference is not None:  # RepConv is merged for inference
            yield replace(case, targets={"plain": gpu_inference if gpu else inference})
            yield replace(case, memory_format=torch.contiguous_format, targets={"plain": None})
        yield replace(case, mode="deployed", targets={"plain": gpu_inference if gpu else inference})
        targets: Targets = {"plain": None, "compiled": gpu_training} if gpu else {"plain": training}
        yield replace(case.with_batch(4), mode="training", targets=targets, saved_target=None if gpu else saved)


def cases(device: torch.device) -> list[Case]:
    """Every operation and block, with the batch sizes and the targets for a kind of device."""
    gpu = device.type == "cuda"
    return [case.with_batch(GPU_BATCH_SIZE) if gpu else case for case in (*_deformable_cases(gpu), *_block_cases(gpu))]
