"""Inference through a recorded program, which runs a detector's CPU kernels without the Python between them."""

import itertools
import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from steelblocks import backends
from steelblocks.nn.norms import is_plain
from steelblocks.ops.operation import is_plain_call, needs_grad


class _Snapshot:
    """Some layers' attributes, hooks and children, and where their tensors lie."""

    def __init__(self, layers: nn.Module) -> None:
        names = ("__dict__", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
        tables = [getattr(module, name) for module in layers.modules() for name in names]
        self._empty, self._filled = [table for table in tables if not table], [table for table in tables if table]
        self._tensors = [*layers.parameters(), *layers.buffers()]
        self._values, self._places = self._read()

    def _read(self) -> tuple[list[Any], list[tuple[int, bool]]]:
        values = list(itertools.chain.from_iterable(map(dict.values, self._filled)))
        return values, [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def holds(self) -> bool:
        values, places = self._read()
        same_values = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return same_values and places == self._places and not any(self._empty)


def _is_recordable(layers: nn.Module) -> bool:
    """False if a host's code runs in them, since a program would leave it out."""
    return not needs_grad(*layers.parameters()) and all(
        type(part).__module__.startswith(("steelblocks.", "torch.nn."))
        and is_plain(part, type(part))
        and not part.training
        for part in layers.modules()
    )


def _is_ordinary_call(x: Tensor) -> bool:
    if not (x.is_cpu and is_plain_call((x,))) or needs_grad(x) or torch.is_autocast_enabled("cpu"):
        return False
    if _global_forward_hooks or _global_forward_pre_hooks or torch._C._len_torch_function_stack():
        return False
    return bool(backends.candidates(backends.choice.name, "cpu", "program"))


class ProgramReplay:
    """Gives what `run(x)` would, bit for bit, where `run` calls only `layers`. A copy or a pickle of it is empty.

    It keeps one program, with its buffers, for the last kind of call that came twice in a row. Recording costs several
    calls' time, so each recording doubles the run of calls that the next one waits for, up to 64. Other calls, those
    from a second thread at once, and all after a change to the layers go to `run`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: Hashable = None
        self._streak, self._patience = 0, 2
        self._recorded: Hashable = None
        self._snapshot: _Snapshot | None = None
        self._program: Callable[[Tensor], Tensor] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProgramReplay, ()

    def __call__(self, run: Callable[[Tensor], Any], layers: nn.Module, x: Tensor) -> Any:
        if not _is_ordinary_call(x) or not self._lock.acquire(blocking=False):
            return run(x)
        try:
            return self._serve(run, layers, x)
        finally:
            self._lock.release()

    def _serve(self, run: Callable[[Tensor], Any], layers: nn.Module, x: Tensor) -> Any:
        kind = layers, x.shape, x.dtype, torch.is_grad_enabled(), torch.get_num_threads()
        if kind == self._recorded and self._snapshot is not None and self._snapshot.holds():
            self._streak = 0
            return run(x) if self._program is None else self._program(x)
        self._latest, self._streak = kind, self._streak + 1 if kind == self._latest else 1
        if self._streak < self._patience:
            return run(x)
        self._streak, self._patience = 0, min(2 * self._patience, 64)
        recordable = _is_recordable(layers)
        result, self._program = backends.kernels_of("cpu", "program").record(run, x) if recordable else (run(x), None)
        self._recorded, self._snapshot = kind, _Snapshot(layers)
        return result
