"""Every private name of torch that we use, each with its reason."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator  # the base of the operators that take functions
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm  # the one base of all its BatchNorms
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten  # libraries register their classes here

from steelblocks.parameters import PLAIN_TYPES

__all__ = ["BatchNorm", "HigherOrderOperator", "tree_flatten", "tree_map_only", "tree_unflatten"]

dict_version = torch._C._dynamo.guards.dict_version  # changes when a dict does, on every Python; it imports no compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])

_KEYS = torch._C.DispatchKey
_version = operator.attrgetter("_version")


# Operators. Nothing public describes one, or shows those that a model calls without importing the compiler.


OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)  # of what `torch.ops` holds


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
    if type(x) not in PLAIN_TYPES or x.layout is not torch.strided:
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


class UnwatchingMode(torch.overrides.TorchFunctionMode):
    """A mode that has no need to see the calls of a module."""


def is_innermost_mode(kind: type) -> bool:
    count = torch._C._len_torch_function_stack()
    return count > 0 and type(torch._C._get_function_stack_at(count - 1)) is kind


def is_every_module_watched() -> bool:
    """True under a global hook, or a torch function mode other than that of a default device, or one of ours."""
    if _module._global_forward_hooks or _module._global_forward_pre_hooks:
        return True
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not isinstance(mode, DeviceContext | UnwatchingMode) for mode in modes)


def _arguments_of_running(function: Callable[..., Any]) -> Mapping[str, Any] | None:
    code, frame = inspect.unwrap(function).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


def state_dict_being_loaded() -> Mapping[str, Any]:
    """All of it. `load_state_dict` shows a module only the keys that start with its name and a dot."""
    return (_arguments_of_running(nn.Module.load_state_dict) or {}).get("state_dict", {})


def uncompiled(module: nn.Module) -> Any:
    """What `torch.compile` has wrapped, or the module itself."""
    return module._orig_mod if "_orig_mod" in module._modules else module


def script_graphs(module: Any) -> list[str]:
    """Those of a TorchScript module's own methods, as text. It need not have a `forward`."""
    return [str(module._c._get_method(name).graph) for name in module._c._method_names()]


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


def is_stock(module: Any, kind: type[nn.Module]) -> bool:
    """True if calling `module` would run the forward pass of `kind` and nothing else: no subclass, patch or hook."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """A module's attributes take several times as long, but a wrapper such as FSDP may have put the tensors there."""
    table = module._parameters
    return (table["weight"], table["bias"]) if "weight" in table and "bias" in table else (module.weight, module.bias)


def running_buffers(norm: Any) -> tuple[Any, Any, Any]:
    """A BatchNorm's mean, variance and count of batches, as quickly. Each is None unless it is a buffer."""
    table = norm._buffers
    return table.get("running_mean"), table.get("running_var"), table.get("num_batches_tracked")


# Methods of nn.Module that we override, as torch's own layers do. A public hook would have to be kept by every copy.
OVERRIDDEN = (
    "_apply",  # to learn of a move to another device or dtype
    "_load_from_state_dict",  # to change a module's children before their tensors are loaded
)


# Operations. These are asked on every call, so a C function is bound as it is.

are_transforms_active = torch._C._are_functorch_transforms_active  # vmap, grad and jvp; nothing public tells
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor  # as `is_grads_batched` makes them
count_dispatch_modes = torch._C._len_torch_dispatch_stack  # tracers and counters, which must see our operators
is_profiling = torch._C._autograd._profiler_enabled  # in this thread, by torch.profiler
profiler_range = torch._C._profiler._RecordFunctionFast  # `record_function` costs ten times as much, inside the range
increment_versions = torch._C._increment_version  # of tensors that a kernel has changed; the public one is a wrapper


def is_transformed() -> bool:
    """True under vmap, grad, jvp and forward-mode differentiation, none of which can see into a kernel."""
    return are_transforms_active() or forward_ad._current_level >= 0


def with_autograd() -> Any:
    """Switches autograd on again inside a registered operator, where `torch.enable_grad` alone does not."""
    return torch._C._SetExcludeDispatchKeyGuard(_KEYS.AutogradFunctionality, False)


def wrap_recomputation(wrap: Callable[[Any], Any]) -> None:
    """Wraps the function with which the innermost non-reentrant checkpoint will run again, if there is one."""
    pack, _unpack = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
        frame = inspect.getclosurevars(inspect.unwrap(pack)).nonlocals.get("frame")
        if frame is not None:
            frame.recompute_fn = wrap(frame.recompute_fn)


def flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each active FlopCounterMode. The public way to add one imports Triton."""
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    return [counter.flop_registry for counter in counters if counter and hasattr(counter, "flop_registry")]


# The compiler and the exporters.


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compiled_only_inline(function: _Function) -> _Function:
    """The compiler traces it as part of a caller. Called from plain Python, it and all that it calls run as written."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_exporting() -> bool:
    """True under torch.export, torch.jit.trace and either ONNX exporter."""
    # The flag itself, because on torch 2.11 `torch.compiler.is_exporting()` is true under torch.compile too.
    return torch.compiler._is_exporting_flag or bool(torch._C._get_tracing_state())


@contextmanager
def paused_tracer() -> Iterator[None]:
    """Nothing public hides code from torch.jit.trace."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def onnx_export_arguments() -> Mapping[str, Any] | None:
    """Those of the `torch.onnx.export` call that this thread is in, by their public names.

    Neither exporter tells a model its opset, and the one built on torch.export keeps it nowhere but on the stack.
    """
    return _arguments_of_running(torch.onnx.export)


# Launches and threads.

EXTENSION_FILE = torch._C.__file__  # through which the loader finds the C functions of torch's thread pool
zero_each, lerp_each = torch._foreach_zero_, torch._foreach_lerp_  # one launch for a whole list, as in torch.optim
sleep_on_device = torch.cuda._sleep  # nothing public keeps a GPU busy for a given time without using its memory
