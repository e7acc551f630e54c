"""All that a plan assumes of a model, in a form that is quick to check before each call."""

import dis
import functools
import itertools
import operator
import sys
import threading
import types
import weakref
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steelblocks import _torch, backends
from steelblocks.inference.graph import Uncapturable

MAX_EXTRA_ENTRIES = 20_000  # beyond the modules' own; a check of these takes about half a millisecond

_LIBRARIES = {"torch", "steelblocks", "numpy", *sys.stdlib_module_names} - {"__main__"}
_IMMUTABLE = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_RECORDS = types.SimpleNamespace, Namespace, UserDict, UserList, ChainMap  # of the libraries, and filled by users


def is_library(module: str | None) -> bool:
    """True for a module whose own variables and classes are trusted not to change what a model computes."""
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_same(old: Any, new: Any) -> bool:
    """A model may set an attribute to an equal value in each call."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_is_same, old, new))
    return type(old) in _IMMUTABLE and old == new


def _contents(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _slot(owner: Any, slot: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return None


class _Variables:
    """Global variables, slots or the cells of a closure, as a live collection of their values."""

    def __init__(self, read: Callable[[Any], Any], keys: Sequence[Any]) -> None:
        self.read, self.keys = read, keys

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        return map(self.read, self.keys)


class Snapshot:
    """The objects that a model's attributes and code lead to, and the versions and places of the tensors that it read.

    torch does not count a write through NumPy, or a buffer's `.data`. On the CPU a digest of the values finds those.

    Args:
        runs_hooks: The module's own hooks count too, and not only its descendants'.
    """

    def __init__(self, module: nn.Module, runs_hooks: bool) -> None:
        self._seen: dict[Any, Any] = {}
        self._empty: list[dict[Any, Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._dict_versions: list[int] = []
        self._dict_values: list[tuple[Any, ...]] = []
        self._tables: list[Any] = []
        self._sizes: list[int] = []
        self._values: list[Any] = []
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self.tensors: list[Tensor] = []
        self._places: list[int] = []
        self._counted: list[Tensor] = []
        self._versions: list[int] = []
        self._kernels = None if backends.missing_reason("cpu") else backends.kernels_of("cpu", "digest")
        self._digest = self._kernels and self._kernels.Digest()
        self._stamped: list[Any] = []  # the dicts and the parts
        self._stamp: int | None = None
        self._spare = MAX_EXTRA_ENTRIES
        self._seen[id(module)] = None  # it owns the snapshot, which must not keep it alive
        self._seen.update({} if runs_hooks else {id(table): table for table in _torch.forward_hooks(module)})
        self._follow(self._members(module))
        self._held = [x for x in self._seen.values() if isinstance(x, types.ModuleType)]
        self._parts = list(module.modules())[1:]
        self._classes = list(map(type, self._parts))
        self._stamped += self._parts

    def _add(self, table: Any) -> Any:
        self._tables.append(table)
        self._sizes.append(len(table))
        self._values += table
        return table

    def _add_dict(self, table: dict[Any, Any]) -> tuple[Any, ...]:
        self._stamped.append(table)
        if not table:  # as most of a module's are
            self._empty.append(table)
            return ()
        self._dicts.append(table)
        self._dict_versions.append(_torch.dict_version(table))
        self._dict_values.append(values := tuple(dict.values(table)))
        self._spare -= len(values)
        return values

    def _follow(self, pending: list[Any]) -> None:
        while pending:
            x = pending.pop()
            if type(x) not in _IMMUTABLE and id(x) not in self._seen:
                self._seen[id(x)] = x
                pending += () if isinstance(x, Tensor) else self._members(x)
            if len(self._values) > self._spare:
                raise Uncapturable("it holds too many Python objects to check in each call")

    def _members(self, x: Any) -> Any:
        if isinstance(x, nn.Module):
            self._spare += 64
            self._add_dict(vars(x))
            # torch does not count the move of a BatchNorm's statistics, but does that of its number of batches.
            count = _torch.running_buffers(x)[2] if isinstance(x, _torch.BatchNorm) else None
            if count is not None and not (count.is_cpu and self._digest):
                self.watch_tensor(count)
            return [type(x), *(value for name, value in vars(x).items() if name not in _torch.UNUSED_IN_FORWARD)]
        if isinstance(x, type):
            return () if is_library(x.__module__) else [*self._add(vars(x).values()), *x.__bases__]
        if isinstance(x, Iterator | threading.local | ContextVar) or type(x).__module__.startswith("numpy.random"):
            raise Uncapturable(f"it holds a {type(x).__name__}, whose state cannot be seen")
        if isinstance(x, types.ModuleType) or (is_library(type(x).__module__) and not isinstance(x, _RECORDS)):
            return self._items(x)
        entries = (entry for kind in type(x).__mro__ if "__slots__" in vars(kind) for entry in vars(kind).values())
        slots = [entry for entry in entries if isinstance(entry, types.MemberDescriptorType)]
        return [type(x), getattr(x, "__dict__", None), *self._items(x), *self._read(functools.partial(_slot, x), slots)]

    def _items(self, x: Any) -> Any:
        """What an object leads to by way of a built-in type."""
        if isinstance(x, dict):
            return self._add_dict(x)
        if isinstance(x, list | set | deque | bytearray):
            return self._add(x)
        if isinstance(x, tuple | frozenset):
            return x
        if isinstance(x, types.FunctionType):
            if is_library(x.__globals__.get("__name__")):
                return [getattr(x, "__wrapped__", None)]
            return [vars(x), x.__defaults__, x.__kwdefaults__, *self._read(_contents, x.__closure__ or ())]
        if isinstance(x, types.MethodType | types.BuiltinMethodType):
            return x.__self__, getattr(x, "__func__", None)
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, weakref.ref):
            return [x()]
        if isinstance(x, np.ndarray):
            self._spare -= x.nbytes // 256
            self._arrays.append((x, x.tobytes()))
        return ()

    def _read(self, read: Callable[[Any], Any], keys: Sequence[Any]) -> list[Any]:
        return list(self._add(_Variables(read, keys))) if keys else []

    def _watch_variables(self, namespace: dict[str, Any], names: Sequence[str]) -> list[Any]:
        fresh = [name for name in names if (id(namespace), name) not in self._seen]
        self._seen.update(dict.fromkeys(((id(namespace), name) for name in fresh), namespace))
        self._follow(self._read(namespace.get, fresh))
        return list(map(namespace.get, names))

    def watch_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """The global variables that it uses, and what it may name in any Python module that it can reach."""
        used = dict.fromkeys(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
        names, visited = code.co_names, set()
        pending = [*self._watch_variables(namespace, list(used)), *self._held, *map(sys.modules.get, names)]
        while pending:
            if isinstance(module := pending.pop(), types.ModuleType) and module not in visited:
                visited.add(module)
                if module.__name__ == "numpy.random" or (module is np and "random" in names):
                    raise Uncapturable("it draws random numbers, with NumPy")
                if not is_library(module.__name__):
                    pending += self._watch_variables(vars(module), [name for name in names if name in vars(module)])

    def leads_to(self, x: Tensor) -> bool:
        return id(x) in self._seen

    def watch_tensor(self, x: Tensor) -> None:
        self.tensors.append(x)
        self._places.append(x.data_ptr())
        if not x.is_inference():  # a digest alone misses a new shape or strides, and changes that cancel in its sum
            self._counted.append(x)
            self._versions += _torch.versions([x])
        if x.is_cpu and self._digest is not None:
            self._digest.add(x)

    def _dicts_and_classes_hold(self) -> bool:
        stamp = self._kernels.stamp(self._stamped) if self._kernels else None
        if stamp is not None and stamp == self._stamp:
            return True
        if any(self._empty) or list(map(type, self._parts)) != self._classes:
            return False
        if (versions := list(map(_torch.dict_version, self._dicts))) != self._dict_versions:
            for table, old, new, values in zip(
                self._dicts, self._dict_versions, versions, self._dict_values, strict=True
            ):
                if old != new and not _is_same(values, tuple(dict.values(table))):
                    return False
            self._dict_versions = versions
        self._stamp = stamp
        return True

    def holds(self) -> bool:
        if not self._dicts_and_classes_hold() or list(map(len, self._tables)) != self._sizes:
            return False
        if not all(map(operator.is_, itertools.chain.from_iterable(self._tables), self._values)):
            latest = list(itertools.chain.from_iterable(self._tables))
            if not all(map(_is_same, self._values, latest)):
                return False
            self._values = latest
        return (
            list(map(Tensor.data_ptr, self.tensors)) == self._places
            and _torch.versions(self._counted) == self._versions
            and (self._digest is None or self._digest.holds())
            and all(array.tobytes() == values for array, values in self._arrays)
        )
