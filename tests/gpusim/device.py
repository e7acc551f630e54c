"""Puts the emulated GPU behind the triton back end."""

import contextlib
import functools
import importlib
import os
import pkgutil
from typing import NamedTuple
from unittest import mock

import triton
from triton import JITFunction

from steelblocks import backends, kernels
from steelblocks.kernels import launch
from tests.gpusim.compilation import checked_compilation
from tests.gpusim.driver import Driver

H100_PROCESSORS = 132
# Triton 3.6 and 3.7 bundle an assembler that miscompiles for Hopper, so that is where they are tested.
DEFAULT_TARGET = os.environ.get("GPUSIM_TARGET") or ("sm_90" if triton.__version__[:4] in ("3.6.", "3.7.") else "sm_80")

_driver_of = functools.cache(Driver)


@functools.cache
def kernel_modules():
    names = [module.name for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    return [kernels, *map(importlib.import_module, names)]


def _forget_device():
    """Drops the plans, the failures and the choices of back end that belong to another device."""
    launch._plans.clear()
    backends.failed.clear()
    for module in (backends, *kernel_modules()):
        for value in vars(module).values():
            if isinstance(value, functools._lru_cache_wrapper) and value.__module__.startswith("steelblocks"):
                value.cache_clear()


@contextlib.contextmanager
def emulate(target=None, processors=1, sample=None):
    """Runs the triton back end's compiled kernels on CPU tensors. Gives a list, to which each `Launch` is added.

    Args:
        target: One of `driver.TARGETS`.
        processors: The multiprocessors that grids are sized for. With one, tiny maps still go round the kernels' loops.
        sample: Run only this many blocks of each launch, and count their work; the results are then garbage.
            With 0 nothing runs, and meta tensors will do.
    """
    driver, device_type = _driver_of(target or DEFAULT_TARGET), backends.device_type
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_device)
        stack.callback(driver.unload_all)
        _forget_device()
        for module in kernel_modules():
            if hasattr(module, "processors"):
                stack.enter_context(mock.patch.object(module, "processors", return_value=processors))
        for context in (
            mock.patch.dict(vars(triton.knobs.runtime), interpret=False),  # Triton compiles,
            mock.patch.dict(os.environ, TRITON_INTERPRET="1"),  # and yet the back end takes CPU tensors
            mock.patch.object(backends, "device_type", lambda x: "cpu" if x.is_meta else device_type(x)),
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch.multiple(driver, processors=processors, sample=sample, launches=[]),
            checked_compilation(),
            backends.use_backend("triton"),
        ):
            stack.enter_context(context)
        yield driver.launches


class Specialisation(NamedTuple):
    """What Triton compiles once."""

    kernel: JITFunction
    key: str


@contextlib.contextmanager
def dry_run(processors=H100_PROCESSORS):
    """As `emulate`, but nothing is compiled. The list gets the `Specialisation` that each launch would need."""
    with (
        emulate(processors=processors) as launches,
        mock.patch.object(Driver, "get_current_device", return_value="a device with no kernels"),
        mock.patch.object(
            JITFunction, "_do_compile", lambda kernel, key, *_: launches.append(Specialisation(kernel, key))
        ),
    ):
        yield launches
