"""One call of a function, recorded as a list of kernel calls on buffers of its own: a CUDA graph for the CPU.

Between two kernels a model spends tens of microseconds in Python, whose code and data each kernel pushes out of the
cache. A program leaves all that out, and allocates nothing but its result.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty

MAX_BYTES = 128 << 20  # a call that needs more is so long that its Python does not count
MAX_COPIED_BYTES = 256 << 10  # torch's results are copied into their buffers, which must cost next to nothing

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


@dataclass(eq=False)
class _Buffer:
    """Memory that is in use from one step to another."""

    size: int
    first: int
    last: int
    start: int = 0


class _View:
    """Stands for a tensor in a buffer, without keeping its memory alive."""

    def __init__(self, buffer: _Buffer, x: Tensor) -> None:
        self.buffer, self.dtype, self.offset, self.layout = buffer, x.dtype, x.storage_offset(), (x.shape, x.stride())

    def within(self, memory: Tensor) -> Tensor:
        return memory.view(self.dtype).as_strided(*self.layout, self.buffer.start // self.dtype.itemsize + self.offset)


def _compute_into(targets: Sequence[Tensor], operator: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    results = operator(*args, **kwargs)
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else results, strict=True):
        target.copy_(result)


class _Recorder(TorchDispatchMode):
    """Notes each kernel and each torch operator that writes memory. A tensor that it did not see made is a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]] = []
        self.buffers: list[_Buffer] = []
        self.repeatable = True
        self._owners: weakref.WeakKeyDictionary[UntypedStorage, _Buffer] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler, which takes a second

    def add_buffer(self, storage: UntypedStorage) -> None:
        self._owners[storage] = buffer = _Buffer(storage.nbytes(), len(self.steps), len(self.steps))
        self.buffers.append(buffer)

    def refer(self, x: Tensor) -> Tensor | _View:
        """What stands for `x` in the next step."""
        if (buffer := self._owners.get(x.untyped_storage())) is None:
            return x
        buffer.last = len(self.steps)
        return _View(buffer, x)

    def _add_step(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        args, kwargs = tree_map_only(Tensor, self.refer, (args, kwargs))
        self.steps.append((function, args, kwargs))

    def note_kernel(self, name: str, args: Sequence[Any]) -> None:
        if name != "prefer_huge_pages":
            self._add_step(getattr(native, name), *args)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "steelblocks":
            with self:  # again, to see what the operation is made of
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        result = operator(*args, **kwargs)
        outputs = tree_leaves(result)
        if _UNREPEATABLE.intersection(operator.tags) or not all(isinstance(x, Tensor) for x in outputs):
            self.repeatable = False
        elif operator._schema.is_mutable:
            self._add_step(operator, *args, **kwargs)
        else:
            given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            fresh = [storage for x in outputs if (storage := x.untyped_storage()) not in given]
            for storage in fresh:
                self.add_buffer(storage)
            if fresh and operator.overloadpacket.__name__ not in _ALLOCATORS:
                self.repeatable &= all(storage.nbytes() <= MAX_COPIED_BYTES for storage in fresh)
                self._add_step(_compute_into, outputs, operator, *args, **kwargs)
        return result


def _place(buffers: Sequence[_Buffer]) -> int:
    """Gives each buffer, in the order they were made, the lowest start that is free. Returns the bytes they span."""
    live: list[_Buffer] = []
    for buffer in buffers:
        buffer.size += -buffer.size % 64
        live = sorted((other for other in live if other.last >= buffer.first), key=lambda other: other.start)
        for other in live:
            if other.start >= buffer.start + buffer.size:
                break
            buffer.start = other.start + other.size
        live.append(buffer)
    return max(buffer.start + buffer.size for buffer in buffers)


@dataclass
class Program:
    """It reads its constants where they lie, so it follows changes to their values. Only one thread may run it."""

    input: Tensor
    steps: list[Callable[[], object]]
    output: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        self.input.copy_(x)
        for step in self.steps:
            step()
        return self.output.clone()


def record(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Program | None]:
    """function(x), and a program for other inputs of that shape and dtype, unless one would be wrong or no faster."""
    recorder, x = _Recorder(), x.clone()
    recorder.add_buffer(x.untyped_storage())
    input = recorder.refer(x)
    native.observe(recorder.note_kernel)
    try:
        with recorder:
            result = function(x)
    finally:
        native.observe(None)
    output, size = recorder.refer(result), _place(recorder.buffers)
    if not recorder.repeatable or size > MAX_BYTES:
        return result, None
    with torch.inference_mode(False):  # or the buffers could be written only in inference mode
        memory = empty(size // 4)
        input, steps, output = tree_map_only(_View, lambda view: view.within(memory), (input, recorder.steps, output))
    return result, Program(input, [partial(step, *args, **kwargs) for step, args, kwargs in steps], output)
