"""Our kernels get a sound assembler, and nobody else's are touched."""

import lzma
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from steelblocks.backends import KernelError
from steelblocks.kernels import assembler
from steelblocks.kernels.launch import kernel
from tests.gpusim import emulate
from tests.gpusim.binary import Binary

is_unsound = not assembler._is_sound(triton.knobs.nvidia.ptxas.version)
with_unsound_assembler = pytest.mark.skipif(not is_unsound, reason="this Triton's assembler is sound")


def square(a, result):
    index = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(result + index, tl.dot(tl.load(a + index), tl.load(a + index)))


def binary_of(declare, target="sm_90"):
    with emulate(target, sample=0) as launches:
        declare(square)[(1,)](torch.empty(64, 64, dtype=torch.float16), torch.empty(64, 64))
    return launches[0].binary


def compiling(declare):
    def declared(function):
        with mock.patch.dict(vars(triton.knobs.runtime), interpret=False):
            return declare(function)

    return declared


def test_only_our_wgmma_kernels_are_assembled_again():
    environment, ptxas = dict(os.environ), triton.knobs.nvidia.ptxas.path
    theirs, ours, theirs_again = (binary_of(compiling(declare)) for declare in (triton.jit, kernel, triton.jit))
    assert ours.uses_wgmma
    assert ours.ptx == theirs.ptx
    assert (ours.cubin != theirs.cubin) == is_unsound
    assert theirs_again == theirs
    assert binary_of(compiling(kernel), "sm_80") == binary_of(compiling(triton.jit), "sm_80")
    assert (dict(os.environ), triton.knobs.nvidia.ptxas.path) == (environment, ptxas)


def test_without_a_sound_assembler_the_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(assembler, "FIRST_SOUND_VERSION", (99, 0))
    with pytest.raises(KernelError, match="miscompiles for Hopper"):
        binary_of(compiling(kernel))


def test_a_kernel_without_its_ptx_is_refused(monkeypatch):
    """As with TRITON_STORE_BINARY_ONLY, where nothing tells whether it uses wgmma."""
    monkeypatch.setattr(assembler, "FIRST_SOUND_VERSION", (99, 0))
    compile_kernel = triton.compile

    def binary_only(*args, **options):
        compiled = compile_kernel(*args, **options)
        del compiled.asm["ptx"]
        return compiled

    monkeypatch.setattr(triton, "compile", binary_only)
    with pytest.raises(KernelError, match="TRITON_STORE_BINARY_ONLY"):
        binary_of(compiling(kernel))


def faults_with(ptxas):
    """In an MLP's backward kernel for 64 fp16 channels, as Triton 3.6 compiled it, without line information."""
    ptx = lzma.decompress(Path(__file__).with_name("miscompiled.ptx.xz").read_bytes()).decode()
    return Binary("_mlp_backward", 12288, ptx, assembler._assemble(ptxas.path, ptx)).miscompiled


@with_unsound_assembler
def test_the_bundled_assembler_is_caught_miscompiling():
    """So the sweep of widths can fail."""
    assert "reads unwritten UR" in faults_with(triton.knobs.nvidia.ptxas)[0]


def test_the_sound_assembler_gets_the_same_code_right():
    assert not faults_with(triton.knobs.nvidia.ptxas_blackwell if is_unsound else triton.knobs.nvidia.ptxas)
