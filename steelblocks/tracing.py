"""What export and tracing change for a block."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from steelblocks import _torch
from steelblocks._torch import is_exporting

__all__ = ["is_exporting", "target_opset", "untraced"]

Result = TypeVar("Result")

_DEFAULT_OPSET = 20  # of both ONNX exporters


def target_opset() -> int:
    """The opset of the `torch.onnx.export` call that is tracing the caller, or 0 if there is none."""
    if not is_exporting() or torch.compiler.is_dynamo_compiling():
        return 0
    arguments = _torch.onnx_export_arguments()
    return 0 if arguments is None else arguments["opset_version"] or _DEFAULT_OPSET


def untraced(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls `function` out of torch.jit.trace's sight. There, sizes are tensors, and each test of one warns."""
    if not torch.jit.is_tracing():
        return function(*args, **kwargs)
    with _torch.paused_tracer():
        return function(*args, **kwargs)
