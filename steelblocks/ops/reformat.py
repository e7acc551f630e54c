"""A map in the other memory format. torch's own copy between the two is several times slower on the CPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from steelblocks.layout import is_channels_last, with_format
from steelblocks.ops.operation import Operation
from steelblocks.tracing import is_exporting

SMALLEST = 2**14  # below this many elements, the call would cost more than the kernel saves


def reference(x: Tensor) -> list[Tensor]:
    return [with_format(x, not is_channels_last(x))]


def _outputs(x: Tensor) -> list[Tensor]:
    other = torch.contiguous_format if is_channels_last(x) else torch.channels_last
    return [torch.empty_like(x, memory_format=other)]


operation = Operation("reformat", "", reference, _outputs, keeps_format=False)


def _converted(x: Tensor, channels_last: bool) -> Tensor:
    if torch.compiler.is_compiling() or is_exporting() or is_channels_last(x) == channels_last or x.numel() < SMALLEST:
        return with_format(x, channels_last)
    return operation(x)[0]


def to_channels_last(x: Tensor) -> Tensor:
    """For a block's input, so that its operations do not each convert it."""
    return _converted(x, True)


def in_format_of(x: Tensor, like: Tensor) -> Tensor:
    """For a block's result."""
    return x if is_exporting() else _converted(x, is_channels_last(like))


def via_channels_last(run: Callable[[Tensor, Tensor | None], Tensor], x: Tensor, skip: Tensor | None) -> Tensor:
    """run(x, skip), converting a contiguous map once where each of a back end's kernels would convert it and back.

    Those are the back ends that have a kernel for this operation.
    """
    if is_exporting() or x.dim() != 4 or is_channels_last(x) or not operation.candidates(x):
        return run(x, skip)
    inner = to_channels_last(x)
    return in_format_of(run(inner, inner if skip is x else skip), x)
