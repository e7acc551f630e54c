"""Which back end serves an operation, and why one is missing.

A back end is a package with one module for each operation that it has kernels for, named as the operation is.
The module lies at the package's top or in the folder of its family. ops/operation.py says what it holds.
"""

import functools
import importlib
import os
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch

from steelblocks._torch import constant_when_compiled

PACKAGES = {"cpu": "steelblocks.cpu", "triton": "steelblocks.kernels", "cuda": "steelblocks.cuda"}
NAMES = ("auto", "reference", *PACKAGES)


class BackendUnavailableError(RuntimeError):
    """A back end was asked for by name, and cannot run here."""


class KernelError(RuntimeError):
    """A kernel could not be compiled, or does not fit the device."""


class FallbackWarning(UserWarning):
    """Plain PyTorch runs where kernels were expected."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = os.environ.get("STEELBLOCKS_BACKEND") or "auto"


choice = _Choice()
failed: dict[tuple[str, str], str] = {}  # why a back end no longer serves an operation, by the names of both
records: list[dict[str, set[str]]] = []


def _interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def missing_reason(name: str) -> str | None:
    """Why a back end cannot run here, or None if it can."""
    if name not in PACKAGES:
        return None
    if name != "cpu" and not torch.cuda.is_available() and not (name == "triton" and _interpreting()):
        return "torch finds no CUDA device"
    try:
        importlib.import_module(PACKAGES[name])
    except ImportError as error:
        return str(error)
    return None


def _require(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown back end {name!r}; expected one of {', '.join(NAMES)}")
    if reason := missing_reason(name):
        raise BackendUnavailableError(f"the {name} back end is not available: {reason}")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's operations on "auto", "reference", "cpu", "triton" or "cuda".

    An operation that the back end has no kernel for goes to the next one: cuda, then triton, then reference.
    """
    _require(name)
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def device_type(x: torch.Tensor) -> str:
    """`x.device.type`, which takes several times as long."""
    return "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type


@functools.cache
def _module_paths(backend: str) -> dict[str, str]:
    package = importlib.import_module(PACKAGES[backend])
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return {module.name.rpartition(".")[2]: module.name for module in found if not module.ispkg}


@functools.cache
def kernels_of(backend: str, operation: str) -> ModuleType:
    return importlib.import_module(_module_paths(backend)[operation])


_refusals = SimpleNamespace()  # torch.compile can follow an attribute that is set while it traces, but no import


@functools.cache
def _load_refusal(backend: str, operation: str) -> str:
    key = f"{backend}_{operation}"
    setattr(_refusals, key, getattr(kernels_of(backend, operation), "refusal", None))
    return key


@constant_when_compiled
def _refusal_key(backend: str, operation: str) -> str:
    return _load_refusal(backend, operation)


def refusal_of(backend: str, operation: str) -> Callable[..., str | None] | None:
    """The function with which a back end turns down some of an operation's calls, if it has one."""
    return getattr(_refusals, _refusal_key(backend, operation))


@functools.cache
def has_kernels(backend: str, operation: str) -> bool:
    return operation in _module_paths(backend)


def device_reason(name: str, device_index: int) -> str | None:
    """Why a back end cannot serve a device, or None if it can."""
    if (reason := missing_reason(name)) or name != "triton":
        return reason
    return importlib.import_module(PACKAGES[name]).unsupported_reason(device_index)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def preferences(requested: str, device_type: str) -> list[str]:
    """The back ends that a choice allows on a kind of device, in order."""
    _require(requested)
    if device_type == "cuda":
        return {"auto": ["triton"], "triton": ["triton"], "cuda": ["cuda", "triton"]}.get(requested, [])
    if device_type == "cpu":
        return {"auto": ["cpu"], "cpu": ["cpu"], "triton": ["triton"] if _interpreting() else []}.get(requested, [])
    return []


def absence_reason(name: str, operation: str, device_index: int) -> str | None:
    """Why a back end has no working kernels for an operation on a device, or None if it has."""
    if reason := device_reason(name, device_index):
        return reason
    return failed.get((name, operation)) if has_kernels(name, operation) else "it has no kernel for this operation"


@functools.cache
def _candidates(requested: str, device_type: str, operation: str, device_index: int) -> tuple[str, ...]:
    order = preferences(requested, device_type)
    for name in order:
        if reason := device_reason(name, device_index):
            _warn_once(f"steelblocks is running without its {name} kernels: {reason}")
    return tuple(name for name in order if absence_reason(name, operation, device_index) is None)


@constant_when_compiled
def candidates(requested: str, device_type: str, operation: str, device_index: int = -1) -> tuple[str, ...]:
    """The back ends that have working kernels for an operation on a device, in order of preference."""
    return _candidates(requested, device_type, operation, device_index)


def give_up(backend: str, operation: str, error: KernelError) -> None:
    """Takes an operation from a back end for the rest of the process. Each cause is warned of once."""
    is_new = str(error) not in failed.values()
    failed[backend, operation] = str(error)
    _candidates.cache_clear()
    if is_new:
        _warn_once(
            f"steelblocks runs {operation} in plain PyTorch, and will any other operation that fails alike, because a "
            f"{backend} kernel could not be built ({error})"
        )


@contextmanager
def recording() -> Iterator[dict[str, set[str]]]:
    """Gathers, for each operation that any thread calls inside the block, the back ends that ran it."""
    served: dict[str, set[str]] = {}
    records.append(served)
    try:
        yield served
    finally:
        records[:] = [other for other in records if other is not served]
