"""Puts a model's deformable convolutions on our kernels, however it reaches torchvision's.

Every way ends in one operator. A module that may call it gets a subclass of its own class, whose methods run under a
torch function mode that answers that operator. A mode belongs to one thread, so nothing else in the process changes.
"""

import copyreg
import functools
import sys
import warnings
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from steelblocks import _torch
from steelblocks.nn.deform_conv import take_over
from steelblocks.nn.reach import may_call_operator, methods_that_may_call_operator
from steelblocks.ops.deform_conv import deform_conv2d

Model = TypeVar("Model", bound=nn.Module)


def _operator(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    """`torch.ops.torchvision.deform_conv2d`. Its result is always contiguous, and a caller may count on that."""
    window = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return deform_conv2d(input, offset, weight, bias, *window, mask if use_mask else None).contiguous()


def _is_operator(function: Any) -> bool:
    if not isinstance(function, _torch.OPERATOR_TYPES) or "torchvision" not in sys.modules:
        return False
    operator = torch.ops.torchvision.deform_conv2d
    return function is operator or function is operator.default


class _Redirection(_torch.UnwatchingMode):
    @_torch.compiled_only_inline  # on its own, its graph for one method of tensors would be reused for another
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, _torch.HigherOrderOperator):  # as a compiled checkpoint, whose body would lack this mode
            args = [_redirected(x) if isinstance(x, FunctionType | MethodType) else x for x in args]
        if not _is_operator(func):
            return func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():  # a checkpoint inside the method would come back without this mode
            _torch.wrap_recomputation(_redirected)
        return _operator(*args, **(kwargs or {}))


def _run_redirected(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and _torch.is_innermost_mode(_Redirection):
        return function(*args, **kwargs)
    with _Redirection():
        return function(*args, **kwargs)


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    is_already = isinstance(function, functools.partial) and function.func is _run_redirected
    return function if is_already else functools.partial(_run_redirected, function)


def _redirected_method(original: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(original, name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run_redirected(getattr(original, name), self, *args, **kwargs)

    return method


class _Accelerated(nn.Module):
    def __init_subclass__(cls) -> None:
        """Keeps the original's from running, which may register the class or ask for arguments."""


@functools.cache
def _picklable(metaclass: type) -> type:
    """pickle stores a class by its name, which is the original's, unless its metaclass has another way."""
    derived = type(metaclass.__name__, (metaclass,), {})

    def reduce(kind: Any) -> Any:
        return (_subclass, vars(kind)["_made_from"]) if "_made_from" in vars(kind) else kind.__qualname__

    copyreg.pickle(derived, reduce)
    return derived


@functools.cache
def _subclass(original: Any, methods: tuple[str, ...]) -> Any:
    members: dict[str, Any] = {name: _redirected_method(original, name) for name in methods}
    members |= {"__module__": original.__module__, "__doc__": original.__doc__, "_made_from": (original, methods)}
    metaclass: Any = type(original)
    return _picklable(metaclass)(original.__name__, (_Accelerated, original), members)


def _redirect_methods(module: nn.Module, served_apart: set[int]) -> None:
    if "forward" in vars(module) and may_call_operator(module.forward, module, served_apart):
        module.forward = _redirected(module.forward)
    if isinstance(module, _Accelerated) or not (methods := tuple(methods_that_may_call_operator(module, served_apart))):
        return
    kind: Any = type(module)
    if parametrize.is_parametrized(module):  # whose class has to stay the outermost, to be removed again
        base = _subclass(kind.__bases__[0], methods)
        module.__class__ = type(base)(kind.__name__, (base,), dict(vars(kind)))
    else:
        module.__class__ = _subclass(kind, methods)


def _redirect_nodes(module: torch.fx.GraphModule) -> None:
    function = sys.modules["torchvision.ops"].deform_conv2d
    if nodes := [node for node in module.graph.nodes if node.target is function or _is_operator(node.target)]:
        for node in nodes:
            node.target = _function if node.target is function else _operator
        module.recompile()


def _function(*args: Any, **kwargs: Any) -> Tensor:
    """`torchvision.ops.deform_conv2d`."""
    return deform_conv2d(*args, **kwargs).contiguous()


def accelerate(model: Model) -> Model:
    """Has `model` use our kernels for all of torchvision's deformable convolutions, in place, and returns it.

    That covers `torchvision.ops.DeformConv2d`, its subclasses, and modules that call the function under any name. The
    modules keep their identity, so keys, parameters, optimiser state, hooks and `isinstance` stay as they are.
    """
    modules, theirs = list(model.modules()), getattr(sys.modules.get("torchvision.ops"), "DeformConv2d", None)
    served_apart = set(map(id, modules))
    for module in reversed(modules):
        if type(module) is theirs:
            take_over(module)
        if isinstance(module, torch.jit.ScriptModule):
            if any("torchvision::deform_conv2d" in graph for graph in _torch.script_graphs(module)):
                warnings.warn("a TorchScript module keeps torchvision's deformable convolution", stacklevel=2)
        elif isinstance(module, torch.fx.GraphModule):
            if theirs is not None:
                _redirect_nodes(module)
        else:
            _redirect_methods(module, served_apart)
    return model
