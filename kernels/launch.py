"""Host arithmetic for launches. Triton's own `cdiv` and `next_power_of_2` take microseconds a call from Python."""

import functools

import torch
import triton

INTERPRETING: bool = triton.knobs.runtime.interpret


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


def block_size(count: int, smallest: int = 1, largest: int = 1 << 20) -> int:
    """The power of two that covers `count`, kept within two bounds."""
    return max(smallest, min(1 << (count - 1).bit_length(), largest))


@functools.cache
def processors(device: torch.device) -> int:
    """The number of multiprocessors to fill. The interpreter gets one, so that tiny maps still go round the loops."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 1 if INTERPRETING else 132  # compiling ahead of time, for an H100


@functools.cache
def uses_tensor_cores(device: torch.device) -> bool:
    """False before Ampere, where Triton's matrix products run on plain arithmetic and spill."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def needs_int64(*tensors: torch.Tensor | None) -> bool:
    """True if an offset into one of the tensors, or into a dense copy of it, may come near 2³¹."""
    return any(
        t is not None and max(t.numel(), t.untyped_storage().nbytes() // t.element_size()) >= 1 << 30 for t in tensors
    )
