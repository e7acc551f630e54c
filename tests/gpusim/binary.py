"""A kernel as the emulated device loaded it, and what can be read from its code without running it."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass, field

import triton

from tests.gpusim.miscompilation import find_faults


@dataclass(frozen=True)
class Binary:
    name: str
    shared: int  # bytes a block
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)

    def _read_with(self, tool, *flags):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return subprocess.run([tool.path, *flags, file.name], text=True, capture_output=True, check=True).stdout

    @functools.cached_property
    def _usage(self):
        usage = self._read_with(triton.knobs.nvidia.cuobjdump, "--dump-resource-usage")
        return re.search(r"REG:(?P<registers>\d+) STACK:(?P<spilled>\d+)", usage)

    @property
    def registers(self):
        return int(self._usage["registers"])

    @property
    def spilled(self):
        """Bytes a thread."""
        return int(self._usage["spilled"])

    @property
    def machine_code(self):
        return self._read_with(triton.knobs.nvidia.nvdisasm, "--print-code", "--no-dataflow")

    @functools.cached_property
    def miscompiled(self):
        """What is wrong in the machine code, if the kernel uses wgmma."""
        return find_faults(self.machine_code, self.shared) if self.uses_wgmma else []

    @property
    def uses_wgmma(self):
        return "wgmma.mma_async" in self.ptx

    @property
    def uses_tensor_cores(self):
        return self.uses_wgmma or "mma.sync" in self.ptx

    @property
    def loads_vectors(self):
        return bool(re.search(r"ld\.global\S*\.(v4\.[bf]32|v2\.b64)|cp\.async\.c[ag]\S* .*, 0x10", self.ptx))

    @property
    def has_ordered_atomics(self):
        return bool(re.search(r"\b(atom|red)\.global\S*\.(acq_rel|acquire|release)", self.ptx))
