"""Watches the Python that runs between a model's operators, for what a graph of them would leave out."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor

from steelblocks.inference.graph import Uncapturable
from steelblocks.inference.snapshot import Snapshot, is_library

_HOST_READERS = {"tolist", "numpy", "data_ptr", "const_data_ptr", "untyped_storage", "apply_", "map_"}
# The compiled modules through which Python reaches a clock, a file, another thread or a random number.
_OUTSIDE = {"time", "_datetime", "datetime", "posix", "nt", "_io", "_socket", "_thread", "_queue", "_random", "random"}


class PythonWatch:
    """A profiler. It adds the variables that the model's code names to a snapshot, and vets each compiled call."""

    def __init__(
        self, snapshot: Snapshot, refuse: Callable[[Uncapturable], None], read_on_host: Callable[[Tensor, str], None]
    ) -> None:
        self.snapshot, self.refuse, self.read_on_host = snapshot, refuse, read_on_host
        self._is_paused = False
        self.is_vetting = True  # until something is refused
        self.saw_autocast = False
        self._import: FrameType | None = None
        self._seen: set[CodeType] = set()

    @staticmethod
    def is_available() -> bool:
        """A thread has one profiler."""
        return sys.getprofile() is None

    def __enter__(self) -> None:
        sys.setprofile(self._notice)

    def __exit__(self, *_: object) -> None:
        sys.setprofile(None)
        del self.refuse, self.read_on_host  # or the tracer's tensors would wait for the garbage collector

    def pause(self, is_paused: bool) -> None:
        """For the inside of an operator. From Python 3.12 on, changing the profiler costs more than it would save."""
        self._is_paused = is_paused
        if sys.version_info < (3, 12):
            sys.setprofile(None if is_paused else self._notice)

    def _notice(self, frame: FrameType, event: str, function: Any) -> None:
        if self._is_paused:
            return
        if self._import is not None:  # which reads files, but only once
            self._import = None if frame is self._import and event == "return" else self._import
        elif event == "call" and frame.f_code.co_filename.startswith("<frozen importlib"):
            self._import = frame
        elif event == "c_return" and function is torch.set_autocast_enabled:
            self.saw_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        elif event == "c_call" and self.is_vetting:
            self._vet(function)
        elif event == "call" and self.is_vetting and frame.f_code not in self._seen:
            self._seen.add(frame.f_code)
            if not is_library(frame.f_globals.get("__name__")):
                try:
                    self.snapshot.watch_code(frame.f_code, frame.f_globals)
                except Uncapturable as refusal:
                    self.refuse(refusal)

    def _vet(self, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if isinstance(owner, Tensor):
            if name in _HOST_READERS:
                self.read_on_host(owner, f"{name}()")
            return
        if name == "__exit__":  # of a lock, as in `functools.cached_property`. Waiting for a thread takes other calls.
            return
        kind = owner if isinstance(owner, type) else type(owner)
        module = owner.__name__ if isinstance(owner, ModuleType) else function.__module__ or kind.__module__
        if name in ("print", "input", "open", "_to_dlpack", "_to_dlpack_versioned") or module in _OUTSIDE:
            self.refuse(Uncapturable(f"it calls {name}(), which reaches outside the model", final=False))
        elif function.__module__ and not is_library(module):
            self.refuse(Uncapturable(f"it calls {module}.{name}(), whose compiled code cannot be followed"))
