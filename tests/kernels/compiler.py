"""Compiles launches for GPUs that are not there.

Triton's own JIT does the work, on meta tensors and a driver that only names a target, so each kernel is specialised
exactly as it would be on a GPU.
"""

import re
import subprocess
from dataclasses import dataclass

import triton
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir
from triton.runtime.jit import JITFunction

from steelblocks import backends

_launches = []


class Driver:
    architecture = 90

    def get_current_device(self):
        return self.architecture  # the JIT keeps a target and a cache for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


@dataclass
class Binary:
    name: str
    grid: tuple
    registers: int
    spilled: int
    shared: int
    ptx: str

    @property
    def loads_vectors(self):
        return bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.c[ag]\S* .*, 0x10", self.ptx))

    @property
    def uses_tensor_cores(self):
        return bool(re.search(r"mma\.sync|wgmma\.mma_async", self.ptx))

    @property
    def has_ordered_atomics(self):
        return bool(re.search(r"\b(atom|red)\.global\S*\.(acq_rel|acquire|release)", self.ptx))


def _describe(kernel, grid):
    passed = [kind for kind in tree_leaves(list(kernel.src.signature.values())) if kind != "constexpr"]
    declared = re.search(r"tt\.func public .*", kernel.asm["ttir"])[0]
    assert len(re.findall(r"%[\w.]+: ", declared)) == len(passed), f"{kernel.name} and its launcher disagree"
    path = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Binary(kernel.name, tuple(grid), registers, stack, kernel.metadata.shared, kernel.asm["ptx"])


def binaries(run, architecture):
    """What each distinct launch made by `run()` compiles to."""
    Driver.architecture = architecture
    _launches.clear()
    run()
    return [_describe(kernel, grid) for kernel, grid in dict.fromkeys(_launches)]


def install():
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        _launches.append((run(self, *args, grid=grid, warmup=True, **kwargs), grid))

    def verify_carried(self, name, after, before):
        """A loop carries a variable only if one pass leaves it another value. The interpreter hides that."""
        verify(self, name, after, before)
        if name in self.local_defs:
            assert flatten_values_to_ir([after]) != flatten_values_to_ir([before]), f"{name} is not carried"

    verify = CodeGenerator._verify_loop_carried_variable
    JITFunction.run, CodeGenerator._verify_loop_carried_variable = compile_only, verify_carried
    triton.runtime.driver.set_active(Driver())
    backends._live = lambda requested, device_type: ("triton",)
