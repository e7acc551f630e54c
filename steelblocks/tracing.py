"""What export and tracing change for a block."""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from steelblocks import _torch
from steelblocks._torch import is_exporting

__all__ = ["fx_call", "fx_leaf", "is_exporting", "target_opset", "untraced"]

Result = TypeVar("Result")

_DEFAULT_OPSET = 20  # of both ONNX exporters
_UNTRACED_CALL = nn.Module.__call__  # torch.fx replaces it while it traces
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_FX_ARGUMENTS = (nn.Module, Tensor, Proxy, str, int, float, type(None))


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


def _tracer_of(*values: Any) -> Any:
    return next((value.tracer for value in values if isinstance(value, Proxy)), None)


def fx_call(function: Callable[..., Any], *args: Any) -> Any:
    """One node of a torch.fx graph that calls `function`, or None unless an argument is being traced.

    `function` itself asks, so that it stays whole under any name, and when a pickled graph is traced again.
    """
    tracer = None if nn.Module.__call__ is _UNTRACED_CALL else _tracer_of(*args)
    return None if tracer is None else tracer.create_proxy("call_function", function, args, {})


def fx_leaf(kind: type[nn.Module], block: nn.Module, *args: Any) -> Any:
    """One node of a torch.fx graph for `kind.forward(block, *args)`, or None unless the block is being traced.

    A block chooses its kernels by its input, its mode and its children, so a graph must call it and not look inside.
    """
    if nn.Module.__call__ is _UNTRACED_CALL:
        return None
    if (tracer := _tracer_of(*args) or _tracer_of_parameters(block)) is None:
        return None
    if block is not tracer.root and _torch.is_stock(block, kind):
        given = args[:-1] if args[-1] is None else args
        return tracer.create_proxy("call_module", tracer.path_of_module(block), given, {})
    # Its hooks and a subclass's own steps are in the graph already. And a graph has no name for its root.
    target = _members_of(block) if block is tracer.root else block
    return tracer.create_proxy("call_function", forward_of, (f"{kind.__module__}:{kind.__name__}", target, *args), {})


def _tracer_of_parameters(block: nn.Module) -> Any:
    """For a block whose input is a constant, such as a buffer."""
    path, _, name = next(block.named_parameters(), ("",))[0].rpartition(".")
    return _tracer_of(getattr(block.get_submodule(path), name, None))


def _fits_graph(value: Any) -> bool:
    return all(map(_fits_graph, value)) if isinstance(value, tuple | list) else isinstance(value, _FX_ARGUMENTS)


def _members_of(block: nn.Module) -> dict[str, Any]:
    """Its tensors, children and settings, in the order of its state dict."""
    names = [name for name, _ in (*block.named_parameters(recurse=False), *block.named_children())]
    names += [*vars(block), *sorted(set(dir(block)) - set(dir(type(block))))]
    members = {name: getattr(block, name) for name in names if name not in _OF_EVERY_MODULE}
    return {name: value for name, value in members.items() if _fits_graph(value)}


def forward_of(class_name: str, block: nn.Module | dict[str, Any], *args: Any) -> Any:
    """What a graph calls to run a class's forward pass on a block, or on its members. Pickles hold this name."""
    if (node := fx_call(forward_of, class_name, block, *args)) is not None:
        return node
    kind = pkgutil.resolve_name(class_name)
    if isinstance(block, dict):
        members, block = block, kind.__new__(kind)
        nn.Module.__init__(block)
        vars(block).update(members)
    return kind.forward(block, *args)
