"""A chain of launches, worked out once for each kind of input and then repeated with new addresses.

A launch from Python costs far more than a small kernel takes to run. A `Plan` runs a function on stand-ins for its
tensors, and notes its launches in place of making them. A call of the plan allocates the results, and one buffer for
everything else that the function allocated, and hands the compiled kernels their arguments directly.

The function may allocate, take views and launch Triton kernels. Anything else raises `NotRepeatableError`.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime import KernelInterface

LANES = 3
_ALIGNMENT = 256  # bytes
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_dtype = operator.attrgetter("dtype")
_patching = threading.Lock()


class NotRepeatableError(Exception):
    """The function does something that a plan would leave out."""


@dataclass(frozen=True)
class _Slot:
    """A view of one of a call's bases, which are its tensors, then its results, and last its scratch buffer."""

    base: int
    offset: int  # bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def within(self, base: Tensor) -> Tensor:
        base = base.detach().view(self.dtype)
        return base.as_strided(self.shape, self.stride, base.storage_offset() + self.offset // self.dtype.itemsize)


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]
    lane: int


def _storage(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[_Launch | str] = []  # or "fork" or "join"
        self.allocated: dict[int, Tensor] = {}
        self.lane = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in _ALLOCATIONS:
            self.allocated[_storage(result)] = result
        elif not func.is_view or any(_storage(x) != _storage(args[0]) for x in tree_leaves(result)):
            raise NotRepeatableError(f"{func} is neither an allocation nor a view")
        return result


class _Thread(threading.local):
    recorder: _Recorder | None = None

    def __init__(self) -> None:
        self.lanes: dict[int, _Lanes] = {}


_thread = _Thread()


@contextmanager
def _recording() -> Iterator[_Recorder]:
    """Triton has no hook that can hold a launch back, so `kernel[grid]` is replaced. Other threads pass through."""

    def with_grid(kernel: Any, grid: tuple[int, ...]) -> Callable[..., Any]:
        if _thread.recorder is not recorder:
            return original(kernel, grid)
        return lambda *args, **options: recorder.steps.append(_Launch(kernel, grid, args, options, recorder.lane))

    with _patching, _Recorder() as recorder:
        original = KernelInterface.__getitem__
        KernelInterface.__getitem__, _thread.recorder = with_grid, recorder
        try:
            yield recorder
        finally:
            KernelInterface.__getitem__, _thread.recorder = original, None


def side_by_side(*branches: Callable[[], Any]) -> list[Any]:
    """Within a plan, the results of up to `LANES` functions whose launches may run at the same time."""
    recorder, results = _thread.recorder, []
    assert recorder is not None
    recorder.steps.append("fork")
    for recorder.lane, branch in enumerate(branches):
        results.append(branch())
    recorder.lane = 0
    recorder.steps.append("join")
    return results


class _Lanes:
    """Streams beside the current one. A plan allocates before they fork and frees after they join."""

    def __init__(self, device: int) -> None:
        self.streams = [torch.cuda.Stream(device, priority=-1) for _ in range(LANES - 1)]
        self.handles = [stream.cuda_stream for stream in self.streams]
        self.device, self.event = device, torch.cuda.Event()

    def fork(self) -> None:
        self.current = torch.cuda.current_stream(self.device)
        self.event.record(self.current)
        for stream in self.streams:
            self.event.wait(stream)

    def join(self) -> None:
        for stream in self.streams:
            self.event.record(stream)
            self.event.wait(self.current)


def signature(tensors: Sequence[Tensor], addresses: Sequence[int]) -> Hashable:
    """All that a plan assumes of tensors, of which the first is a map and the others are dense."""
    aligned = not functools.reduce(operator.or_, addresses) % 16
    return (
        tensors[0].shape,
        aligned or tuple(address % 16 for address in addresses),
        *map(Tensor.stride, tensors),
        *map(Tensor.numel, tensors),
        *map(Tensor.get_device, tensors),
        *map(_dtype, tensors),
    )


class Plan:
    """The launches of `function`, for tensors with the `signature` of these.

    Args:
        function: Gives a list of tensors that it has allocated, and a tree of whatever else is to be `kept`.
    """

    def __init__(self, function: Callable[..., tuple[list[Tensor], Any]], tensors: Sequence[Tensor]) -> None:
        stand_ins = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors]
        with _recording() as recorder:
            results, kept = function(*stand_ins)
        bases = [*stand_ins, *results]
        places, size = {_storage(x): (index, 0) for index, x in enumerate(bases)}, 0
        for storage, x in recorder.allocated.items():
            if storage not in places:
                places[storage] = len(bases), size
                size += -(-x.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT

        def slot(x: Tensor) -> _Slot:
            if _storage(x) not in places:
                raise NotRepeatableError("a tensor is neither an argument nor freshly allocated")
            base, start = places[_storage(x)]
            return _Slot(base, start + int(x.storage_offset()) * x.element_size(), x.dtype, x.shape, x.stride())

        self._steps, self._kept = tree_map_only(Tensor, slot, (recorder.steps, kept))
        self._buffers = [(x.shape, x.stride(), x.dtype) for x in results] + [((size // 4,), (1,), torch.float32)]
        self._device = tensors[0].device
        self._repeat: Callable[..., None] | None = None

    def kept(self, scratch: Tensor | None = None) -> Any:
        """What the function kept. Its tensors, which it must have allocated, are found in a call's scratch buffer."""
        return self._kept if scratch is None else tree_map_only(_Slot, lambda slot: slot.within(scratch), self._kept)

    def __call__(self, tensors: Sequence[Tensor], addresses: Sequence[int], overlap: bool) -> list[Tensor]:
        """The results, then the scratch buffer. With `overlap`, branches that are side by side get a stream each."""
        device = self._device
        buffers = [torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype in self._buffers]
        if self._repeat is None:
            self._launch_and_compile([*tensors, *buffers])
            return buffers
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        if overlap:
            if (lanes := _thread.lanes.get(device.index)) is None:
                lanes = _thread.lanes[device.index] = _Lanes(device.index)
            self._repeat(lanes, stream, *lanes.handles, *addresses, *map(Tensor.data_ptr, buffers))
        else:
            self._repeat(None, *[stream] * LANES, *addresses, *map(Tensor.data_ptr, buffers))
        return buffers

    def _launch_and_compile(self, bases: Sequence[Tensor]) -> None:
        """The first call goes through Triton, which specialises each kernel. Its interpreter gives none to repeat."""
        binaries = []
        for step in self._steps:
            if not isinstance(step, str):
                args, options = tree_map_only(_Slot, lambda slot: slot.within(bases[slot.base]), step[2:4])
                binaries.append(step.kernel[step.grid](*args, **options))
        if all(binary is not None for binary in binaries):
            self._repeat = _unrolled(self._steps, iter(binaries), len(bases))


def _unrolled(steps: Sequence[_Launch | str], binaries: Iterator[Any], bases: int) -> Callable[..., None]:
    """A function of the lanes, their streams and the bases' addresses, with one line for each step."""
    names: dict[str, Any] = {}

    def spelled(value: Any) -> str:
        if isinstance(value, _Slot):
            return f"base{value.base} + {value.offset}"
        if isinstance(value, tuple) and any(isinstance(leaf, _Slot) for leaf in tree_leaves(value)):
            return f"({', '.join(map(spelled, value))},)"
        name = f"constant{len(names)}"
        names[name] = value
        return name

    parameters = ["lanes", *(f"stream{lane}" for lane in range(LANES)), *(f"base{base}" for base in range(bases))]
    lines = [f"def repeat({', '.join(parameters)}):"]
    for step in steps:
        if isinstance(step, str):
            lines.append(f"if lanes: lanes.{step}()")
            continue
        binary, declared = next(binaries), inspect.signature(step.kernel.fn)
        bound = declared.bind(*step.args, **{k: v for k, v in step.options.items() if k in declared.parameters})
        bound.apply_defaults()
        grid = map(spelled, (*step.grid, 1, 1)[:3])
        rest = map(spelled, (binary.function, binary.packed_metadata, None, None, None, *bound.args))
        spelled(binary)  # which owns the loaded code
        lines.append(f"{spelled(binary.run)}({', '.join((*grid, f'stream{step.lane}', *rest))})")
    exec("\n    ".join(lines), names)
    return names["repeat"]
