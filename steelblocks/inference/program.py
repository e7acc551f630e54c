"""One call of a function, recorded as a list of kernel calls on buffers of its own: a CUDA graph for the CPU.

Between two kernels a model spends tens of microseconds in Python, whose code and data each kernel pushes out of the
cache. A program leaves all that out. It reads its inputs where they lie, and allocates nothing but its results.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.fx.node import map_aggregate

from steelblocks import _torch, backends

MAX_BYTES = 256 << 20  # a call that needs more is so long that its Python does not count

_Late = Callable[[list[Tensor]], Any]  # takes the tensors in the slots

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(eq=False)
class _Buffer:
    """Memory that is in use from one step to another. Inputs and results lie outside the arena, and have a `slot`."""

    size: int
    first: int
    last: int
    start: int = 0
    slot: int | None = None


class _View:
    """Stands for a tensor in a buffer, without keeping its memory alive."""

    def __init__(self, buffer: _Buffer, x: Tensor) -> None:
        self.buffer, self.dtype, self.shape, self.stride = buffer, x.dtype, x.shape, x.stride()
        self.offset = x.storage_offset() * x.element_size()

    def among(self, slots: Sequence[Tensor]) -> Tensor:
        assert self.buffer.slot is not None
        return self.within(slots[self.buffer.slot])

    def within(self, memory: Tensor) -> Tensor:
        """`memory` is the arena, or the tensor in the buffer's slot."""
        start = memory.storage_offset() * memory.element_size() + self.buffer.start + self.offset
        if memory.dtype is self.dtype:
            return memory.as_strided(self.shape, self.stride, start // self.dtype.itemsize)
        view = memory.new_empty(0, dtype=self.dtype)
        return view.set_(memory.untyped_storage(), start // self.dtype.itemsize, self.shape, self.stride)


class _Step(NamedTuple):
    function: Callable[..., Any] | str  # a name is a kernel's
    args: Any
    kwargs: Any


def _compute_into(targets: Sequence[Tensor | None], op: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    results = op(*args, **kwargs)
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else results, strict=True):
        if target is not None:
            target.copy_(result)


class _Recorder(_torch.DispatchMode):
    """Notes each kernel and each torch operator that writes memory. A tensor that it did not see made is a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self.buffers: list[_Buffer] = []
        self.is_repeatable = True
        self._owners: weakref.WeakKeyDictionary[UntypedStorage, _Buffer] = weakref.WeakKeyDictionary()

    def add_buffer(self, storage: UntypedStorage) -> _Buffer:
        self._owners[storage] = buffer = _Buffer(storage.nbytes(), len(self.steps), len(self.steps))
        self.buffers.append(buffer)
        return buffer

    def refer(self, x: Any) -> Any:
        """What stands for an argument in the next step."""
        if not isinstance(x, Tensor) or (buffer := self._owners.get(x.untyped_storage())) is None:
            return x
        buffer.last = len(self.steps)
        self.is_repeatable &= _torch.is_ordinary_tensor(x)
        return _View(buffer, x)

    def _add_step(self, function: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> None:
        self.steps.append(_Step(function, *map_aggregate((args, kwargs), self.refer)))

    def note_kernel(self, name: str, arguments: dict[str, Any]) -> None:
        if name != "prefer_huge_pages":
            self._add_step(name, **arguments)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "steelblocks" or _torch.is_composite(op):
            with self:  # again, to see what it is made of
                return _torch.decompose(op, *args, **kwargs)
        result = op(*args, **kwargs)
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        if not all(x is None or isinstance(x, Tensor) for x in outputs):
            self.is_repeatable = False
        elif torch.Tag.inplace_view in op.tags:  # later steps are noted with the new strides
            self.is_repeatable &= outputs[0].untyped_storage().nbytes() <= self._size_of(outputs[0])
        elif _torch.schema_of(op).is_mutable:
            self._add_step(op, *args, **kwargs)
        elif not op.is_view:
            self._note_fresh(op, args, kwargs, outputs)
        return result

    def _size_of(self, x: Tensor) -> int:
        return getattr(self._owners.get(x.untyped_storage()), "size", 0)

    def _note_fresh(self, op: Any, args: Any, kwargs: Any, outputs: list[Any]) -> None:
        given = [x.untyped_storage() for x in _torch.tree_flatten((args, kwargs))[0] if isinstance(x, Tensor)]
        fresh = [x if x is not None and x.untyped_storage() not in given else None for x in outputs]
        storages = dict.fromkeys(x.untyped_storage() for x in fresh if x is not None)
        for storage in storages:
            self.add_buffer(storage)
        if not storages or op.overloadpacket.__name__ in _ALLOCATORS:
            return
        variant, names = _torch.out_variant(op)
        if variant is not None and len(storages) == len(outputs) == len(names):
            self._add_step(variant, *args, **kwargs, **dict(zip(names, outputs, strict=True)))
        elif op.overloadpacket in (torch.ops.aten.clone, torch.ops.aten._to_copy):
            self._add_step(Tensor.copy_, outputs[0], args[0])
        else:
            self._add_step(_compute_into, fresh, op, *args, **kwargs)


def _place(buffers: Sequence[_Buffer]) -> int:
    """Gives each buffer, in the order they were made, the lowest start that is free. Returns the bytes they span."""
    live: list[_Buffer] = []
    for buffer in buffers:
        buffer.size += -buffer.size % 64
        live = sorted((other for other in live if other.last >= buffer.first), key=lambda other: other.start)
        for other in live:
            if other.start >= buffer.start + buffer.size:
                break
            buffer.start = max(buffer.start, other.start + other.size)
        live.append(buffer)
    return max((buffer.start + buffer.size for buffer in buffers), default=0)


def _filler(x: Any) -> _Late | None:
    """A function that gives `x` with tensors in place of its views, or None if it holds none. It visits only those."""
    if type(x) is _View:
        return lambda slots: x.among(slots)
    if not isinstance(x, tuple | list | dict):
        return None
    template: Any = dict(x) if isinstance(x, dict) else list(x)
    items = x.items() if isinstance(x, dict) else enumerate(x)
    places = [(key, filler) for key, item in items if (filler := _filler(item))]
    make = getattr(x, "_make", None)

    def fill(slots: list[Tensor]) -> Any:
        filled = template.copy()
        for key, filler in places:
            filled[key] = filler(slots)
        return filled if make is None else make(filled)

    return fill if places else None


def _bind_late(function: Callable[..., Any], args: Any, kwargs: Any) -> _Late | None:
    """A step with views of an input or a result, which lie somewhere else in each call. None if it has none."""
    given, named, kwargs = _filler(args), _filler(kwargs), dict(kwargs)
    if given is None and named is None:
        return None
    return lambda slots: function(*(given(slots) if given else args), **(named(slots) if named else kwargs))


class Program:
    """It reads its constants where they lie. Only one thread may run it."""

    def __init__(self, recorder: _Recorder, results: list[_View], nbytes: int) -> None:
        cpu = backends.kernels_of("cpu", "tensors")
        self.nbytes, self._results, self._empty = nbytes, results, cpu.empty
        self._sizes = [size for _, size in sorted({(view.buffer.slot, view.buffer.size) for view in results})]
        self._steps: list[tuple[Callable[..., object], bool]] = []
        arena = cpu.empty(nbytes // 4)

        def resolve(x: Any) -> Any:
            return x.within(arena) if type(x) is _View and x.buffer.slot is None else x

        for function, *arguments in recorder.steps:
            args, kwargs = map_aggregate(arguments, resolve)
            target = getattr(cpu.native, function) if isinstance(function, str) else function
            if late := _bind_late(target, args, kwargs):
                self._steps.append((late, True))
            elif not isinstance(function, str):
                self._steps.append((functools.partial(function, *args, **kwargs), False))
            else:
                if not self._steps or not isinstance(self._steps[-1][0], cpu.native.Calls):
                    self._steps.append((cpu.native.Calls(), False))
                self._steps[-1][0].append(function, **kwargs)  # type: ignore[attr-defined]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        slots = [*inputs, *[self._empty((size + 3) // 4) for size in self._sizes]]
        for step, is_late in self._steps:
            step(slots) if is_late else step()
        return [view.among(slots) for view in self._results]


def record(
    function: Callable[[Sequence[Tensor]], list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], Program | None]:
    """function(inputs), and a program for other inputs with those shapes and strides, unless one would be wrong."""
    recorder, native = _Recorder(), backends.kernels_of("cpu", "tensors").native
    if len({x.untyped_storage() for x in inputs}) < len(inputs):
        return function(inputs), None
    inputs = [x.detach() for x in inputs]
    for slot, x in enumerate(inputs):
        buffer = recorder.add_buffer(x.untyped_storage())
        buffer.slot, buffer.start = slot, -int(x.storage_offset()) * x.element_size()
    native.observe(recorder.note_kernel)
    try:
        with recorder:
            results = function(inputs)
    finally:
        native.observe(None)
    views = list(map(recorder.refer, results))
    if not recorder.is_repeatable or not all(type(view) is _View and view.buffer.slot is None for view in views):
        return results, None
    for slot, buffer in enumerate(dict.fromkeys(view.buffer for view in views), len(inputs)):
        buffer.slot = slot
    nbytes = _place([buffer for buffer in recorder.buffers if buffer.slot is None])
    if nbytes > MAX_BYTES:
        return results, None
    with torch.inference_mode(False):  # or the buffers could be written only in inference mode
        return results, Program(recorder, views, nbytes)
