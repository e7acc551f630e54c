"""What export and tracing change for a block."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def is_exporting() -> bool:
    """True under torch.export, torch.jit.trace and either ONNX exporter."""
    # The flag itself, because on torch 2.11 `torch.compiler.is_exporting()` is true under torch.compile too.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def untraced(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls `function` out of torch.jit.trace's sight. There, sizes are tensors, and each test of one warns."""
    if not torch.jit.is_tracing():
        return function(*args, **kwargs)
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
