"""x ⊙ up(σ(BatchNorm(strips(blur(maxpool(x)))))): a gate from four strip filters at a third of the resolution.

The tensors are x, the C×4×33 strips, and the norm's weight, bias, mean and variance (the last two None for the
batch's). The 1×2×C statistics that the norm used follow the result. For backward the kernels add three coarse maps in
channels-last fp32: the blurred one, the filtered one and the gate. Triton's also add the place of each window's
maximum, and the strips merged into one window.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map, empty_pixels
from steelblocks.ops.norm_act import batch_norm
from steelblocks.ops.operation import Operation

REACH = 6
SIDE = 2 * REACH + 1
STRIPS, STRIP_WEIGHTS = 4, 33


def coarse_size(size: int) -> int:
    return (size + 2) // 3


def _blur(x: Tensor, channels: int) -> Tensor:
    """The padding is a gather, which takes sides of 1 and 2 and needs no branch on the size in an exported graph."""
    for axis in (2, 3):
        last = x.shape[axis] - 1
        places = torch.arange(-1, last + 3, device=x.device)
        x = x.index_select(axis, (last - (last - places.abs()).abs()).clamp(min=0))
    k = torch.arange(4, device=x.device)
    taps = (1 + k * (3 - k)).to(x.dtype) / 8  # (1, 3, 3, 1)/8
    return F.conv2d(x, (taps[:, None] * taps).repeat(channels, 1, 1, 1), stride=3, groups=channels)


def _places(device: torch.device) -> Tensor:
    """Where each strip's weights lie in a SIDE×SIDE kernel: vertical, horizontal, and two along the anti-diagonal.

    They are worked out on the device, because a copy from the host could not be captured in a CUDA graph.
    """
    along, across = torch.arange(-5, 6, device=device)[:, None], torch.arange(-1, 2, device=device)
    offsets = (along, across), (across, along), (along, across - along), (across - along, along)
    return torch.stack([(row + REACH) * SIDE + column + REACH for row, column in offsets]).flatten(1)


def _filter(x: Tensor, strips: Tensor, channels: int) -> Tensor:
    places = _places(x.device).expand(channels, STRIPS, STRIP_WEIGHTS)
    merged = strips.new_zeros(channels, STRIPS, SIDE * SIDE).scatter(2, places, strips).sum(1)
    return F.conv2d(x, merged.view(channels, 1, SIDE, SIDE).to(x.dtype), padding=REACH, groups=channels)


def gate_with(norm: Callable[[Tensor], Tensor], x: Tensor, strips: Tensor) -> Tensor:
    """The operation in plain PyTorch, around any norm."""
    channels = int(strips.shape[0])
    gate = norm(_filter(_blur(F.max_pool2d(x, 3, 1, 1), channels), strips, channels)).sigmoid()
    for axis in (3, 2):
        size = x.shape[axis]
        gate = gate.index_select(axis, torch.arange(size, device=x.device) * gate.shape[axis] // size)
    return x * gate


def reference(
    x: Tensor, strips: Tensor, weight: Tensor, bias: Tensor, mean: Tensor | None, variance: Tensor | None, *, eps: float
) -> list[Tensor]:
    statistics = []

    def norm(filtered: Tensor) -> Tensor:
        result, used = batch_norm(filtered, weight, bias, mean, variance, eps)
        statistics.append(used[None])
        return result

    return [gate_with(norm, x, strips).to(x.dtype), *statistics]


def empty_coarse(x: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    return empty_pixels(x, n, channels, coarse_size(height), coarse_size(width), dtype=torch.float32)


def _outputs(x: Tensor, *_: Tensor | None, eps: float) -> list[Tensor]:
    statistics = x.new_empty(1, 2, x.shape[1], dtype=torch.float32)
    return [empty_map(x, *x.shape), statistics, empty_coarse(x), empty_coarse(x), empty_coarse(x)]


def _flops(x: Tensor, strips: Tensor, *_: Tensor | None, eps: float) -> int:
    return 2 * x.shape[0] * coarse_size(x.shape[2]) * coarse_size(x.shape[3]) * strips.numel()


operation = Operation("strip_gate", "float eps", reference, _outputs, flops=_flops)
