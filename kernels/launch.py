"""How kernels are declared and launched, and the host's arithmetic for that."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from steelblocks.backends import KernelError

from .assembler import soundly_assembled

INTERPRETING: bool = triton.knobs.runtime.interpret
MAX_PLANS = 4096

Plan = TypeVar("Plan")
_runtime = triton.knobs.runtime
# Triton 3.8 unloads a binary that its cache drops, as when two threads compile it at once. A `Launch` or a CUDA graph
# may still hold its address.
_compiled: list[Any] = []


def _kernel_error(error: BaseException) -> KernelError:
    """Triton wraps the cause in an error for each calling function, each with a listing of the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return KernelError(f"{type(error).__name__}: {lines[-1] if lines else ''}")


class _Kernel(triton.JITFunction):
    """Compiles through `soundly_assembled`, and raises KernelError if it cannot be compiled or loaded."""

    @property
    def compile(self) -> Callable[..., Any]:
        return self._compile

    @compile.setter
    def compile(self, function: Callable[..., Any]) -> None:
        """Triton puts its own here for each new device, while another device's thread may be about to compile."""

    @staticmethod
    def _compile(*args: Any, **kwargs: Any) -> Any:
        try:
            compiled = soundly_assembled(triton.compile(*args, **kwargs))
        except Exception as error:
            raise _kernel_error(error) from error
        load = compiled._init_handles

        def load_or_raise() -> None:
            try:
                load()  # builds the launcher, and holds the shared memory and registers to the device's
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise _kernel_error(error) from error

        compiled._init_handles = load_or_raise
        _compiled.append(compiled)
        return compiled


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a function that is launched. It is never specialised on a `tl.int32` or `tl.int64` parameter."""
    if INTERPRETING:
        return triton.jit(function)
    parameters = inspect.signature(function).parameters
    sizes = [name for name, parameter in parameters.items() if parameter.annotation in (tl.int32, tl.int64)]
    return _Kernel(function, do_not_specialize=sizes)


class Launch:
    """A kernel with its grid and its last arguments, to be called with the first ones.

    Triton works out afresh at each launch which binary serves the arguments, which takes longer than a small kernel
    runs. This remembers the binary. So every call must be on one device, with arguments that Triton would specialise
    alike: keep it in a `planned` plan.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *last: Any, **options: int) -> None:
        self.kernel, self.grid, self.last, self.options = kernel, (*grid, 1, 1)[:3], last, options
        self.run: Callable[..., None] | None = None

    def __call__(self, *first: Any) -> None:
        before, after = _runtime.launch_enter_hook, _runtime.launch_exit_hook  # a profiler's
        if self.run is not None and not getattr(before, "calls", before) and not getattr(after, "calls", after):
            return self.run(self.stream(), *self.binary, *first, *self.last)
        compiled = self.kernel[self.grid](*first, *self.last, **self.options)
        if compiled is not None and compiled.function is not None:  # it is loaded on a device
            driver = triton.runtime.driver.active
            self.stream: Callable[[], int] = functools.partial(driver.get_current_stream, driver.get_current_device())
            self.binary: tuple[Any, ...] = compiled.function, compiled.packed_metadata, None, None, None  # and no hooks
            self.run = functools.partial(compiled.run, *self.grid)


_plans: dict[Hashable, Any] = {}


def planned(make: Callable[..., Plan], tensors: Iterable[Tensor | None], settings: Hashable, *args: Any) -> Plan:
    """`make(*args)`, kept for the next call with these settings and tensors of these kinds. It must hold no tensor."""
    key = make, settings, *[t if t is None else (t.dtype, t.numel(), t.stride(), t.data_ptr() % 16) for t in tensors]
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        plan = _plans[key] = make(*args)
    return plan


def cdiv(count: int, step: int) -> int:
    """Triton's own `cdiv` and `next_power_of_2` take microseconds a call from Python."""
    return -(-count // step)


def block_size(count: int, smallest: int = 1, largest: int = 1 << 20) -> int:
    """The power of two that covers `count`, kept within two bounds."""
    return max(smallest, min(1 << (count - 1).bit_length(), largest))


@functools.cache
def processors(device: torch.device) -> int:
    """The number of multiprocessors to fill. The interpreter gets one, so that tiny maps still go round the loops."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return 1 if INTERPRETING else 132  # compiling ahead of time, for an H100


def needs_int64(*tensors: Tensor | None) -> bool:
    """True if an offset into one of the tensors, or into a dense copy of it, may come near 2³¹."""
    return any(
        t is not None and max(t.numel(), t.untyped_storage().nbytes() // t.element_size()) >= 1 << 30 for t in tensors
    )
