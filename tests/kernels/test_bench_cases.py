"""`steelblocks bench` and the GPU check give a verdict and a time only for the kernels that their cases launch."""

import math

import torch

from steelblocks import DeformConv2d
from steelblocks.bench.cases import cases
from tests.gpusim import dry_run
from tests.kernels.cases import Case, launch_only
from tests.kernels.inventory import all_kernels, is_declared


def in_half_precision(case):
    def build():
        module, shapes = case.build().train(case.training), [case.shape]
        if isinstance(module, DeformConv2d):
            shapes.append((case.shape[0], 2 * math.prod(module.kernel_size), *case.shape[2:]))
        inputs = [torch.empty(shape, dtype=torch.float16, memory_format=case.memory_format) for shape in shapes]
        if not case.training:
            return module.half(), *inputs
        return module, *(x.requires_grad_(case.input_grad) for x in inputs)

    return Case(case.name, build, torch.float16 if case.training else None, backward=case.training)


def test_the_gpu_cases_launch_every_kernel():
    """A deployed case does not count, since cuDNN may win its timing."""
    with dry_run() as launches:
        for case in cases(torch.device("cuda")):
            if case.mode != "deployed":
                launch_only(in_half_precision(case))
    declared = set(filter(is_declared, all_kernels()))
    assert declared
    assert not sorted(kernel.__name__ for kernel in declared - {launch.kernel for launch in launches})
