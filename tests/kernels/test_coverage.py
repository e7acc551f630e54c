"""Every kernel runs in the emulator in every precision. A failure asks for a case in the kernel's own file."""

import collections
import dataclasses
import functools
import importlib
from pathlib import Path

import pytest
import torch

from tests.gpusim import dry_run
from tests.kernels.cases import launch_only
from tests.kernels.inventory import all_kernels, is_declared

HALF_ONLY = {"conv.dense"}  # in fp32 the operation goes to cuDNN


def emulated_cases():
    modules = [
        importlib.import_module(f"tests.kernels.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")
    ]
    return [case for module in modules for case in getattr(module, "CASES", []) if not case.large]


def specialisations(case):
    with dry_run(case.processors) as launches:
        dtype = launch_only(case, "cpu")
    return dtype, set(launches)


@functools.cache
def kernels_by_precision():
    run = collections.defaultdict(set)
    for case in emulated_cases():
        dtype, launched = specialisations(case)
        if dtype != torch.float32:
            run[str(dtype).removeprefix("torch.")] |= launched
            continue
        run["tf32" if case.tf32 else "float32"] |= launched
        # Most kernels are the same code with TF32 and without.
        run["float32" if case.tf32 else "tf32"] |= (
            launched & specialisations(dataclasses.replace(case, tf32=not case.tf32))[1]
        )
    return {precision: {kernel for kernel, _ in launched} for precision, launched in run.items()}


def names(kernels):
    return sorted(f"{kernel.__module__.removeprefix('steelblocks.kernels.')}.{kernel.__name__}" for kernel in kernels)


@pytest.mark.parametrize("precision", ["float32", "tf32", "float16", "bfloat16"])
def test_every_kernel_has_a_case(precision):
    exempt = HALF_ONLY if precision in ("float32", "tf32") else ()
    missing = [
        name
        for name in names(all_kernels() - kernels_by_precision()[precision])
        if name.rpartition(".")[0] not in exempt
    ]
    assert not missing, " ".join(missing)


def test_every_kernel_is_declared_as_one():
    """Plain `triton.jit` would miss the sound assembler, and the fallback on the reference."""
    plain = names(kernel for kernel in all_kernels() if not is_declared(kernel))
    assert not plain, f"unused, or launched as plain functions: {' '.join(plain)}"
