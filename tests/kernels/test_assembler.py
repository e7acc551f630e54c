"""Our kernels get a sound assembler, and nobody else's are touched."""

import os
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from steelblocks.backends import KernelError
from steelblocks.kernels import assembler
from steelblocks.kernels.launch import kernel
from tests.gpusim import emulate
from tests.kernels.cases import launch_only
from tests.kernels.test_pixel_mlp import CASES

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


@with_unsound_assembler
def test_the_bundled_assembler_would_miscompile_them():
    """So the sweep of widths can fail."""
    from steelblocks.kernels.lwga.pixel_mlp_backward import mlp_backward

    with (
        mock.patch.object(assembler, "FIRST_SOUND_VERSION", (0, 0)),
        mock.patch.dict(mlp_backward.device_caches, clear=True),
        emulate("sm_90", sample=0) as launches,
    ):
        for case in CASES:
            if case.name.endswith("-64"):
                launch_only(case)
    assert any(launch.binary.miscompiled for launch in launches)
