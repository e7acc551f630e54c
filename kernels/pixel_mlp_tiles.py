"""The launch shapes of `pixel_mlp`, from its first weight, which is hidden channels × channels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import block_size, cdiv, processors


class Tiles(NamedTuple):
    pixels: int
    units: int  # hidden channels
    step: int  # channels in a step of a product
    columns: int  # channels in a tile of the result or of a weight's gradient
    warps: int
    stages: int
    resident: int = 1  # programs of a sweep for each multiprocessor


@functools.cache
def _is_roomy(device: torch.device) -> bool:
    """True for the shared memory of a Hopper, which is more than twice that of the smallest GPUs."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor > 230_000


def _in_steps(expand: Tensor) -> Tiles | None:
    """Modest tiles, where whole rows of the weights would not fit."""
    hidden, channels = expand.shape[:2]
    if expand.element_size() == 4:
        return Tiles(
            32, block_size(hidden, 16, 32), block_size(channels, 16, 32), block_size(channels, 16, 128), 4, 2, 2
        )
    return Tiles(32, 64, 64, 128, 4, 2, 2) if channels > (256 if _is_roomy(expand.device) else 64) else None


def forward_tiles(expand: Tensor, count: int) -> Tiles:
    hidden, width = expand.shape[0], block_size(expand.shape[1], 16)
    if tiles := _in_steps(expand):
        return tiles
    if cdiv(count, 64) < processors(expand.device) // 2:
        return Tiles(16, block_size(hidden, 16, 128 if width < 256 else 64), width, width, 4, 2)
    return Tiles(64 if width <= 64 else 128, block_size(hidden, 16, 64), width, width, 4 if width <= 64 else 8, 2)


def sweep_tiles(kind: str, expand: Tensor) -> Tiles:
    """For the "moments", the first backward pass ("sums") or the second ("input")."""
    hidden, width = expand.shape[0], block_size(expand.shape[1], 16)
    if tiles := _in_steps(expand):
        return tiles
    units = block_size(hidden, 16, 128)
    warps = 8 if units == 128 else 4
    resident = 1 if width > 64 else (12 if kind == "input" else 16) // warps  # as many as the registers hold
    return Tiles(32 if width == 256 else 64, units, width, width, warps, 2, resident)
