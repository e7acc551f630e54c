"""The peers that each block is timed beside, and the speed-up over each that we aim for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from steelblocks.bench.cases import Case, cases


@dataclass(frozen=True, eq=False, kw_only=True)
class TimedCase(Case):
    """A case with its peers.

    Attributes:
        targets: For each peer, the ratio of its time to ours that we aim for, if any. "plain" is the block in eager
            PyTorch on torchvision's deformable convolution, and "compiled" is torch.compile of that.
        saved_target: How many times fewer bytes than the plain block autograd is meant to keep.
    """

    targets: Mapping[str, float | None] = field(default_factory=dict)
    saved_target: float | None = None


class Gains(NamedTuple):
    """Over the plain block, unless the name gives another peer."""

    inference: float | None = None
    contiguous: float | None = None  # inference on a contiguous input
    training: float | None = None
    saved: float | None = None
    onnxruntime: float | None = None
    compiled_training: float | None = None


# By the start of a case's label. The other cases have no peer but the reference.
CPU_GAINS = {
    "deform_dw": Gains(inference=100, contiguous=60, training=150, onnxruntime=4),
    "deform_dense": Gains(inference=12, training=25, onnxruntime=1.5),
    "lwga": Gains(inference=2.5, training=2.5, saved=2.5, compiled_training=2),
    "stem": Gains(inference=3, training=6, saved=4, compiled_training=2),
    "dlka": Gains(inference=10, training=20, compiled_training=2),
    "repconv": Gains(training=1.25, saved=1.2, compiled_training=2),
    "convbnact": Gains(),
}
GPU_GAINS = {
    "deform_dw": Gains(inference=20, training=10),
    "deform_dense": Gains(inference=5, training=2),
    **dict.fromkeys(("lwga", "stem", "dlka"), Gains(inference=3, compiled_training=2)),
    **dict.fromkeys(("repconv", "convbnact"), Gains(inference=1, training=1, compiled_training=1.2)),
}


def _targets(case, gains, on_cpu):
    if case.variant:  # a small batch, where the host is busy: no slower than eager
        return {"plain": 1}
    if case.memory_format == torch.contiguous_format:
        return {"plain": gains.contiguous}
    if case.training:
        return {"plain": gains.training} | ({"compiled": gains.compiled_training} if gains.compiled_training else {})
    is_fastest_way = case.mode == "deployed" or case.label.startswith("deform")
    others = {"onnxruntime": gains.onnxruntime or 2, "openvino": 2, "compiled": 2} if on_cpu and is_fastest_way else {}
    if case.label.startswith("deform"):  # it is one call of torchvision's, which the compiler leaves as it is
        others.pop("compiled", None)
    return {"plain": gains.inference} | others


def block_cases(device):
    """The cases of `steelblocks bench`, with their targets on a kind of device."""
    table, timed = GPU_GAINS if device.type == "cuda" else CPU_GAINS, []
    for case in cases(device):
        gains = next((gains for start, gains in table.items() if case.label.startswith(start)), None)
        aims = (
            {
                "targets": _targets(case, gains, device.type == "cpu"),
                "saved_target": gains.saved if case.training else None,
            }
            if gains
            else {}
        )
        timed.append(TimedCase(**vars(case), **aims))
    return timed
