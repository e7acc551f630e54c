"""Keeps our kernels from an assembler that miscompiles Hopper's matrix instructions.

ptxas 12.8, which Triton 3.6 and 3.7 use for Hopper, can build a wgmma descriptor from registers that nothing wrote. The
kernel then reads shared memory anywhere: it faults, or gives wrong numbers. Which kernels it strikes cannot be told
from their source. Those releases also bundle a later ptxas, for Blackwell, so each of our kernels that uses wgmma is
assembled again with that one. No setting of Triton's changes, and so nobody else's kernels do.
"""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

FIRST_SOUND_VERSION = (12, 9)
HOPPER = 90


def _is_sound(version: str) -> bool:
    return tuple(map(int, version.split("."))) >= FIRST_SOUND_VERSION


def _assemble(ptxas: str, ptx: str) -> bytes:
    target = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0]
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        subprocess.run(
            [ptxas, "-lineinfo", f"--gpu-name={target}", source, "-o", binary], check=True, capture_output=True
        )
        return binary.read_bytes()


def soundly_assembled(compiled: CompiledKernel) -> CompiledKernel:
    """`compiled`, or the same PTX with machine code that can be trusted, which Triton's cache then keeps."""
    if compiled.metadata.target.arch != HOPPER or _is_sound(triton.knobs.nvidia.ptxas.version):
        return compiled
    if (ptx := compiled.asm.get("ptx")) is None:
        raise RuntimeError("Triton kept no PTX to assemble again; unset TRITON_STORE_BINARY_ONLY and empty its cache")
    if "wgmma" not in ptx:
        return compiled
    ptxas = triton.knobs.nvidia.ptxas_blackwell
    if not _is_sound(ptxas.version):
        raise RuntimeError(
            f"ptxas {ptxas.version} miscompiles for Hopper; set TRITON_PTXAS_BLACKWELL_PATH to one of 12.9 or later"
        )
    key = hashlib.sha256(f"{compiled.hash} ptxas {ptxas.version}".encode()).hexdigest()
    name = next(name for name in compiled.metadata_group if name.endswith(".cubin"))
    cache = get_cache_manager(key)
    path = cache.get_file(name) or cache.put(_assemble(ptxas.path, ptx), name)
    return CompiledKernel(compiled.src, {**compiled.metadata_group, name: path}, key)
