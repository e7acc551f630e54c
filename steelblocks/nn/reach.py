"""Which methods of a module may call torchvision's deformable convolution, judged without running any of them.

From a method, every name in its code is looked up in every object that has been met, until nothing new turns up. That
errs towards "may": a method that is wrongly picked only runs a few microseconds slower.
"""

import dis
import functools
import importlib.util
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steelblocks import _torch

# A class that `exec` has made may claim to be of `builtins`.
_LIBRARIES = {"torch", "steelblocks", "numpy", *sys.stdlib_module_names} - {"__main__", "builtins"}
_OPERATOR = {"torchvision", "deform_conv2d"}  # the words of its name, which torchvision's own function has to use too
_IMPORT = dis.opmap["IMPORT_NAME"]
_MOST_ITEMS = 1000  # a longer collection is data, and not a table of functions


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class _Code(NamedTuple):
    """Of a function and those nested in it. A relative import starts with its dots."""

    names: frozenset[str]
    imports: tuple[str, ...]


@functools.lru_cache(4096)
def _read(code: types.CodeType) -> _Code:
    strings = [value for value in code.co_consts if isinstance(value, str)]  # as for `getattr`
    names, imports = {part for name in (*code.co_names, *strings) for part in name.split(".")}, []
    if _IMPORT in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT:
                name = "." * level.argval + step.argval
                imports += [name, *(f"{name}{'.' if step.argval else ''}{member}" for member in members.argval or ())]
    for nested in (_read(value) for value in code.co_consts if isinstance(value, types.CodeType)):
        names |= nested.names
        imports += nested.imports
    return _Code(frozenset(names), tuple(imports))


def _imported(name: str, package: str | None) -> Iterator[Any]:
    """The modules along a dotted name. For one yet to be imported, the operator's words if its source hints at it."""
    try:
        for prefix in itertools.accumulate(importlib.util.resolve_name(name, package).split("."), "{}.{}".format):
            if prefix not in sys.modules:
                loader: Any = None if _is_library(prefix) else importlib.util.find_spec(prefix).loader  # type: ignore[union-attr]
                yield from _OPERATOR if "deform_conv" in loader.get_source(prefix) else ()
                return
            yield sys.modules[prefix]
    except (ImportError, AttributeError, TypeError, ValueError):  # it is no module, or has no source
        return


class _Search:
    def __init__(self, module: nn.Module, served_apart: set[int]) -> None:
        self.module, self.served_apart = module, served_apart
        self.names: set[str] = set()
        self.namespaces: list[Mapping[str, Any]] = []

    def finds_operator(self, *functions: Any) -> bool:
        pending, seen = [self.module, *functions], {}
        while pending and not self.names >= _OPERATOR:
            while pending:
                if id(x := pending.pop()) not in seen:
                    seen[id(x)] = x
                    pending += self._parts(x)
            named = (space[name] for space in self.namespaces for name in self.names.intersection(space))
            pending = [x for x in named if id(x) not in seen]
        return self.names >= _OPERATOR

    def _parts(self, x: Any) -> list[Any]:
        """What `x` leads to whichever names are used. What it leads to by name joins the namespaces."""
        kind = type(x)  # `isinstance` would run the code of a lazy proxy
        if kind is str:
            self.names.update(x.split("."))
        elif kind is types.FunctionType:
            return self._function_parts(x)
        elif kind is types.MethodType:
            return [x.__func__, x.__self__]
        elif kind is types.BuiltinMethodType:  # as an autograd function's `apply`
            return [x.__self__]
        elif kind in (staticmethod, classmethod):
            return [x.__func__]
        elif kind is property:
            return [x.fget]
        elif kind in (functools.partial, functools.partialmethod):
            return [x.func, x.args, x.keywords]
        elif issubclass(kind, _torch.OPERATOR_TYPES):
            return [str(x)]
        elif issubclass(kind, types.ModuleType):
            name = vars(x).get("__name__", "")
            self.namespaces += [] if _is_library(name) else [vars(x)]
            return [name] if "torchvision" in name else []
        elif issubclass(kind, type):
            self.namespaces += [] if _is_library(x.__module__) else [vars(x)]
            is_called_as_a_class = issubclass(x, torch.autograd.Function)
            return [*x.__bases__, vars(x).get("forward" if is_called_as_a_class else "__call__")]
        elif not issubclass(kind, Tensor | int | float):
            return self._object_parts(x)
        return []

    def _function_parts(self, function: Any) -> list[Any]:
        variables, wrapped = function.__globals__, vars(function).get("__wrapped__")
        closure = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        if _is_library(variables.get("__name__")):  # a decorator, at most
            return [wrapped] if wrapped else []
        code = _read(function.__code__)
        self.names |= code.names
        modules = [module for name in code.imports for module in _imported(name, variables.get("__package__"))]
        used = [variables[name] for name in code.names if name in variables]
        return [wrapped, function.__defaults__, function.__kwdefaults__, *closure, *modules, *used]

    def _object_parts(self, x: Any) -> list[Any]:
        kind = type(x)
        try:
            attributes = object.__getattribute__(x, "__dict__")
        except AttributeError:
            attributes = {}
        self.namespaces.append(attributes)
        parts = [kind, attributes.get("__wrapped__")]
        if issubclass(kind, dict | list | tuple | set):
            parts += itertools.islice(dict.values(x) if issubclass(kind, dict) else x, _MOST_ITEMS)
        if issubclass(kind, nn.Module):
            self.namespaces.append(dict(x.named_children()))
            if id(x) not in self.served_apart:
                parts += [kind.forward, *x.children()]
        return parts


def _method(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def may_call_operator(function: Any, module: nn.Module, served_apart: set[int]) -> bool:
    """For a function that `module` runs. Calls of the modules whose ids are in `served_apart` do not count."""
    return _Search(module, served_apart).finds_operator(function)


def methods_that_may_call_operator(module: nn.Module, served_apart: set[int]) -> list[str]:
    """The names of such methods of its class."""
    kind = type(module)
    names = {name for base in kind.__mro__ if not _is_library(base.__module__) for name in vars(base)}
    methods = {name: _method(kind, name) for name in sorted(names) if name == "__call__" or not name.endswith("__")}
    methods = {name: method for name, method in methods.items() if type(method) is types.FunctionType}
    if not methods or not may_call_operator(list(methods.values()), module, served_apart):
        return []
    return [name for name, method in methods.items() if may_call_operator(method, module, served_apart)]
