from functools import partial

import torch

from tests.gpusim import DEFAULT_TARGET
from tests.gpusim.driver import TARGETS
from tests.kernels.cases import SHARED_LIMIT, Case, Limits, checks_of
from tests.lwga_calls import mlp_call

FP16, BF16 = torch.float16, torch.bfloat16
KERNELS = ["mlp_moments", "mlp_forward", "mlp_backward"]
# For a program that has a multiprocessor to itself. Only Hopper runs the code that is compiled for it.
WHOLE_PROCESSOR = TARGETS["sm_90"] * 1024 if DEFAULT_TARGET == "sm_90" else SHARED_LIMIT


def case(name, *args, backward=True, tolerance=None, tf32=False, processors=1, **settings):
    build = partial(mlp_call, *args, **settings)
    return Case(name, build, backward=backward, tolerance=tolerance, tf32=tf32, processors=processors)


def full_size(name, *args, registers, shared=SHARED_LIMIT, backward=True, dtype=FP16, **settings):
    kernels = KERNELS if backward else ["mlp_forward"]
    limits = Limits(registers=registers, shared=shared, vectors=kernels, tensor_cores=kernels)
    build = partial(mlp_call, *args, dtype=dtype, **settings)
    return Case(name, build, backward=backward, tf32=True, large=True, limits=limits)


CASES = [
    case("gate", (2, 12, 9, 11), "gate", layout="sliced"),
    case("gate-running", (1, 4, 5, 3), "gate", batch=False, learns=False),
    case("gate-bf16", (2, 8, 5, 3), "gate", dtype=BF16),
    case("mixer", (3, 4, 7, 9), processors=2),
    case("mixer-tf32", (3, 4, 7, 9), tf32=True),
    case("mixer-wide", (1, 36, 3, 5), layout="contiguous"),
    case("mixer-weights-only", (2, 4, 3, 5), dtype=FP16, grad=False),
    case("mixer-skip", (2, 12, 7, 5), "skip", batch=False, backward=False),
    case("mixer-far-from-zero", (2, 4, 9, 9), mean=100.0, spread=0.1, backward=False, tolerance=1e-3),
    case("gate-relu", (2, 12, 5, 7), "gate", activation="relu"),
    case("mixer-relu-wide", (1, 36, 3, 5), activation="relu"),
    case("mixer-128", (2, 32, 5, 7), dtype=BF16),
    case("mixer-288", (1, 72, 5, 7), dtype=FP16),
    # ptxas 12.8 spares today's kernels at this width, but not every backward pass: see test_assembler.py.
    case("mixer-64", (2, 16, 11, 13), dtype=FP16),
    case("gate-64", (2, 64, 11, 13), "gate", dtype=FP16),
    full_size("gate-batch", (32, 16, 80, 80), "gate", registers=168),
    full_size("mixer-batch", (32, 16, 80, 80), registers=255, shared=WHOLE_PROCESSOR),
    full_size("mixer-batch-relu", (32, 24, 56, 56), activation="relu", registers=255, shared=WHOLE_PROCESSOR),
    full_size("mixer-batch-256", (32, 64, 20, 20), registers=255),
    full_size("mixer-inference", (1, 32, 40, 40), "skip", batch=False, backward=False, registers=255),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)
