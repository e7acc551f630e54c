"""The stem's edge filters in plain PyTorch.

The fixed kernels are worked out on the image's device at each call. A buffer would be left uninitialised by
`to_empty`, and a copy from the host could not be captured in a CUDA graph.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_STRONG, _WEAK, _GROWTH_STEPS = 0.4, 0.2, 8


def _steps(like: Tensor) -> Tensor:
    return torch.arange(-1, 2, device=like.device).to(like.dtype)


def sobel_kernels(channels: int, like: Tensor) -> Tensor:
    """The horizontal and then the vertical derivative for each channel: 2·channels×1×3×3."""
    difference = _steps(like)
    horizontal = (2 - difference.abs())[:, None] * difference
    return torch.stack([horizontal, horizontal.t()] * channels)[:, None]


def laplacian_kernels(channels: int, like: Tensor) -> Tensor:
    distance = _steps(like).abs()
    horizontal = (1 - distance)[:, None] * (3 * distance - 2)
    return torch.stack([horizontal + horizontal.t()] * channels)[:, None]


def canny(image: Tensor) -> Tensor:
    """1 on each channel's thinned edges and 0 elsewhere, with no gradient. It is worked out in at least fp32."""
    x = image.detach().to(torch.promote_types(image.dtype, torch.float32))
    # Sums of slices, not convolutions, which autocast and TF32 would round before the thresholds.
    x = F.pad(x, (2, 2, 2, 2), mode="replicate")
    for _ in range(4):  # (1, 1)/2 four times over is (1, 4, 6, 4, 1)/16
        x = x[..., 1:] + x[..., :-1]
        x = (x[..., 1:, :] + x[..., :-1, :]) / 4
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    across, down = x[..., 2:] - x[..., :-2], x[..., 2:, :] - x[..., :-2, :]
    dx = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    dy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    magnitude = (dx * dx + dy * dy).sqrt()

    m = F.pad(magnitude, (1, 1, 1, 1))
    horizontal = torch.maximum(m[..., 1:-1, :-2], m[..., 1:-1, 2:])
    vertical = torch.maximum(m[..., :-2, 1:-1], m[..., 2:, 1:-1])
    falling = torch.maximum(m[..., :-2, :-2], m[..., 2:, 2:])
    rising = torch.maximum(m[..., :-2, 2:], m[..., 2:, :-2])
    slope = math.tan(math.pi / 8)
    neighbours = torch.where(dx * dy > 0, falling, rising)
    neighbours = torch.where(dx.abs() <= slope * dy.abs(), vertical, neighbours)
    neighbours = torch.where(dy.abs() <= slope * dx.abs(), horizontal, neighbours)
    thinned = magnitude * (magnitude >= neighbours).to(x.dtype)

    edges, weak = (thinned > _STRONG).to(x.dtype), (thinned > _WEAK).to(x.dtype)
    for _ in range(_GROWTH_STEPS):  # a 3×3 maximum, for which `max_pool2d` is ten times slower on a CPU
        near = F.pad(edges, (1, 1, 1, 1))
        near = near[..., :-2].maximum(near[..., 1:-1]).maximum(near[..., 2:])
        edges = near[..., :-2, :].maximum(near[..., 1:-1, :]).maximum(near[..., 2:, :]) * weak
    return edges.to(image.dtype)
