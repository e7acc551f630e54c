"""A map in the other memory format. torch's own copy between the two is several times slower on the CPU."""

import torch
from torch import Tensor

from steelblocks import layout
from steelblocks.ops.operation import Operation
from steelblocks.tracing import is_exporting

SMALLEST = 2**14  # below this many elements, the call would cost more than the kernel saves


def reference(x: Tensor) -> list[Tensor]:
    return [x.contiguous() if layout.is_channels_last(x) else layout.to_channels_last(x)]


def _outputs(x: Tensor) -> list[Tensor]:
    other = torch.contiguous_format if layout.is_channels_last(x) else torch.channels_last
    return [torch.empty_like(x, memory_format=other)]


def _supports(backend: str, x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.shape[1] > 1 and x.shape[2] * x.shape[3] > 1


operation = Operation("reformat", "", reference, _outputs, _supports, keeps_format=False)


def _is_worth_a_kernel(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not is_exporting() and x.numel() >= SMALLEST


def to_channels_last(x: Tensor) -> Tensor:
    """For a block's input, so that its operations do not each convert it."""
    return operation(x)[0] if not layout.is_channels_last(x) and _is_worth_a_kernel(x) else layout.to_channels_last(x)


def in_format_of(x: Tensor, like: Tensor) -> Tensor:
    """For a block's result."""
    differs = _is_worth_a_kernel(x) and layout.is_channels_last(x) != layout.is_channels_last(like)
    return operation(x)[0] if differs else layout.in_format_of(x, like)
