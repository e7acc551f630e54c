"""Every private name of torch that we use, each with its reason."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm  # the one base of all its BatchNorms
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten  # libraries register their classes here

__all__ = ["BatchNorm", "tree_flatten", "tree_map_only", "tree_unflatten"]

dict_version = torch._C._dynamo.guards.dict_version  # changes when a dict does, on every Python; it imports no compiler

_KEYS = torch._C.DispatchKey
_version = operator.attrgetter("_version")


# Operators. Nothing public describes one, or shows those that a model calls without importing the compiler.


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # ours never run under torch.compile, whose import takes seconds


def below_autograd() -> Any:
    """Inside, no graph is built, and a mode sees composite operators whole."""
    return torch._C._AutoDispatchBelowAutograd()


def schema_of(op: Any) -> Any:
    """None for a plain function."""
    return getattr(op, "_schema", None)


def _has_kernel(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def is_composite(op: Any) -> bool:
    """True if an operator is only a function that calls others."""
    return (
        op.namespace != "prim" and _has_kernel(op, _KEYS.CompositeImplicitAutograd) and not _has_kernel(op, _KEYS.CPU)
    )


def decompose(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the function behind a composite operator, or behind one of ours, so that a mode sees what it calls."""
    key = _KEYS.CompositeImplicitAutograd if is_composite(op) else _KEYS.CompositeExplicitAutograd
    return op._op_dk(key, *args, **kwargs)


def _inputs_of(op: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


def _overloads_like(op: Any, packet: Any) -> list[Any]:
    overloads = (getattr(packet, name) for name in packet.overloads())
    return [other for other in overloads if _inputs_of(other) == _inputs_of(op)]


@functools.cache
def out_of_place(op: Any) -> Any:
    """`add.Tensor` for `add_.Tensor`, or None."""
    name = op.overloadpacket.__name__
    if not name.endswith("_") or not hasattr(torch.ops.aten, name[:-1]):
        return None
    overloads = _overloads_like(op, getattr(torch.ops.aten, name[:-1]))
    return next((other for other in overloads if not other._schema.is_mutable), None)


@functools.cache
def out_variant(op: Any) -> tuple[Any, list[str]]:
    """The overload whose CPU kernel writes into given tensors, or None, and the names of those."""
    for other in _overloads_like(op, op.overloadpacket):
        if (names := [x.name for x in other._schema.arguments if x.is_out]) and _has_kernel(other, _KEYS.CPU):
            return other, names
    return None, []


# Tensors.


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each has been changed in place."""
    return list(map(_version, tensors))


def is_ordinary_tensor(x: Tensor) -> bool:
    """True if its storage and strides tell its values."""
    if type(x) not in (Tensor, nn.Parameter) or x.layout is not torch.strided:
        return False
    return not (x.is_nested or x.is_quantized or x.is_neg() or x.is_conj() or x.is_meta)


# Modules. Nothing public lists their hooks, or wraps a call without being a hook.

UNUSED_IN_FORWARD = frozenset(vars(nn.Module())) - {
    "_modules",
    "_parameters",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
}


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def is_every_module_watched() -> bool:
    """True under a global hook, or a torch function mode other than that of a default device."""
    if _module._global_forward_hooks or _module._global_forward_pre_hooks:
        return True
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls a module past `intercept_calls`."""
    return module._call_impl(*args, **kwargs)


def intercept_calls(module: nn.Module, function: Callable[..., Any] | None) -> bool:
    """Sends a module's calls to `function`, as `Module.compile` does, unless they go elsewhere. A copy forgets it."""
    if function is not None and module._compiled_call_impl is not None:
        return False
    module._compiled_call_impl = function
    return True


def convert_own_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """As `Module.to`, without the children."""
    module._apply(convert, recurse=False)
