"""A Triton driver for a GPU that is not there. Triton specialises, compiles, loads and launches as it would on one."""

import functools
import operator
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from triton._utils import find_paths_if
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager
from triton.runtime.jit import mangle_type

from tests.gpusim import machine
from tests.gpusim.binary import Binary
from tests.gpusim.faults import Fault
from tests.gpusim.formats import DTYPES

# The most shared memory that a block may have, in KiB.
TARGETS = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "gfx942": 64}
_LARGEST_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)
_SCRATCH_POINTERS = [np.uint64(0)] * 2  # which Triton appends to every kernel's parameters

_binary = functools.lru_cache(256)(Binary)  # so that what was read from one is not read again


class Launch(NamedTuple):
    binary: Binary
    grid: tuple[int, int, int]
    counts: machine.Counts | None  # if blocks were sampled


def _passed(kinds, values):
    """The arguments that reach the kernel: tuples flattened, and constants left out."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind[0] == "*":
            if not isinstance(value, torch.Tensor):
                raise Fault(f"{value!r} is passed for a pointer")
            yield value
        elif kind != "constexpr":
            yield DTYPES[re.sub(r"^[iu]1$", "u8", kind).replace("fp", "f").replace("i", "s")].type(value)


def parameters(source, arguments):
    return [*_passed(source.signature.values(), arguments), *_SCRATCH_POINTERS]


def _check_specialisation(source, arguments):
    """A GPU takes on trust what a binary was compiled for, and `launch.Launch` reuses one without asking Triton."""

    def at(path, items=arguments):
        return functools.reduce(operator.getitem, path, items)

    kinds = list(source.signature.values())
    for path in find_paths_if(kinds, lambda _, kind: kind[0] == "*"):
        if isinstance(at(path), torch.Tensor) and mangle_type(at(path)) != at(path, kinds):
            raise Fault(f"argument {path} is {at(path).dtype}, and was compiled as {at(path, kinds)}")
    for path, constant in source.constants.items():
        if at(path) is not constant and (isinstance(at(path), torch.Tensor) or at(path) != constant):
            raise Fault(f"argument {path} was compiled as the constant {constant}")
    for path, attributes in source.attrs.items():
        if ["tt.divisibility", 16] in attributes:
            value = at(path)
            if (value.data_ptr() if isinstance(value, torch.Tensor) else value or 0) % 16:
                raise Fault(f"argument {path} was compiled as a multiple of 16")


class _Launcher:
    def __init__(self, driver, source, metadata):
        self.driver, self.source, self.metadata = driver, source, metadata
        self.ptx_path = get_cache_manager(metadata.hash).get_file(f"{source.name}.ptx")

    @functools.cached_property
    def ptx(self):
        if self.ptx_path is None:
            raise Fault(f"{self.metadata.name} was launched on {self.driver.name}, whose code cannot be emulated")
        return Path(self.ptx_path).read_text()

    def __call__(self, x, y, z, stream, cubin, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
        if enter_hook is not None:
            enter_hook(launch_metadata)
        binary, grid = _binary(self.metadata.name, self.metadata.shared, self.ptx, cubin), (x, y, z)
        try:
            _check_specialisation(self.source, arguments)
            counts = self._run(binary, grid, parameters(self.source, arguments))
        except Fault as fault:
            raise Fault(f"{binary.name}: {fault}") from None
        self.driver.launches.append(Launch(binary, grid, counts))

    def _run(self, binary, grid, arguments):
        if not all(0 <= size <= largest for size, largest in zip(grid, _LARGEST_GRID, strict=True)):
            raise Fault(f"no GPU launches a grid of {grid}")
        if len(arguments) != binary.ptx[binary.ptx.index(".entry") :].partition("{")[0].count(".param"):
            raise Fault("the kernel and its launcher disagree on the parameters")
        if self.driver.sample == 0:
            return None
        return machine.run(binary.ptx, grid, 32 * self.metadata.num_warps, binary.shared, arguments, self.driver.sample)


class Driver:
    """Also its own `utils`. There is one for each target, since a loaded kernel keeps its launcher."""

    def __init__(self, name):
        self.name, self.shared_limit, self.utils = name, TARGETS[name] * 1024, self
        self.target = GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm_") else GPUTarget("hip", name, 64)
        self.processors, self.sample, self.launches, self._functions = 1, None, [], set()

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.name  # Triton keeps its kernels, and the device's properties, under this key

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": self.shared_limit, "multiprocessor_count": self.processors}

    def launcher_cls(self, source, metadata):
        self._functions.add(source.fn)
        return _Launcher(self, source, metadata)

    def load_binary(self, name, cubin, shared, device):
        """A module, a function, registers, spills, and the most threads a block. The function is the cubin."""
        return name, cubin, 0, 0, 1024

    def unload_module(self, module):
        pass

    def unload_all(self):
        """Triton unloads a kernel through whichever driver is active when it is collected, so none may stay loaded."""
        while self._functions:
            for kernel in self._functions.pop().device_caches[self.name][0].values():
                kernel.module = kernel.function = kernel._run = None
