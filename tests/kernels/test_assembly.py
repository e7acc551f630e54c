"""No kernel that uses wgmma is miscompiled, over a sweep of widths. The source does not tell which are at risk."""

from unittest import mock

import pytest
import torch
from triton import JITFunction

from steelblocks import LWGA, SobelStem
from steelblocks.nn.lwga import Context
from tests.gpusim import DEFAULT_TARGET, dry_run
from tests.kernels.cases import Case, launch_only, launches_of
from tests.kernels.inventory import all_kernels, multiplies
from tests.kernels.test_deform_conv import problem
from tests.kernels.test_inference import attention, convolution, joined
from tests.maps import feature_map

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def block(make, shape, dtype, training):
    def build():
        return make().train(training), feature_map(*shape, grad=shape[1] > 3)

    return {"build": build, "autocast": None if dtype == FP32 else dtype, "backward": training}


def lwga(channels, dtype, training=True):
    """The mixer has all the channels; the gate and the attention have a quarter."""
    return block(lambda: LWGA(channels, "pooled"), (32, channels, 40, 40), dtype, training)


def selective(channels, dtype):
    return block(lambda: Context(channels, "conv", "gelu"), (32, channels, 40, 40), dtype, training=True)


def stem(channels, dtype, training=True):
    return block(lambda: SobelStem(3, channels), (8, 3, 640, 640), dtype, training)


def deformable(channels, dtype):
    return {"build": lambda: problem((16, channels, 40, 40), channels, dtype=dtype)}


def dense(channels, dtype, batch):
    return {"build": convolution((batch, channels, 40, 40), channels, dtype=dtype), "backward": False}


def pointwise(channels, dtype, batch):
    return {"build": joined(batch, (80, 80), [(channels, 2), (channels, 1)], channels, dtype), "backward": False}


def head_attention(channels, dtype, batch):
    return {"build": attention(batch, channels, 20, 20, dtype=dtype), "backward": False}


def sweep(make, dtype, widths, **options):
    suffix = "".join(f"-{name}-{value}" for name, value in options.items())
    name = f"{make.__name__}-{str(dtype).removeprefix('torch.')}{suffix}"
    return [Case(f"{name}-{width}", **make(width, dtype, **options), tf32=True) for width in widths]


SWEEP = [
    *sweep(lwga, FP16, [16, 32, 48, 64, 96, 128, 192, 256]),
    *sweep(lwga, BF16, [48, 64, 256]),
    *sweep(lwga, FP32, [32, 64]),
    *sweep(lwga, FP16, [32, 48, 64, 128, 256], training=False),
    *sweep(selective, FP16, [8, 16, 32, 48, 64, 128, 256]),
    *sweep(selective, BF16, [64]),
    *sweep(selective, FP32, [16, 64]),
    *sweep(stem, FP16, [16, 32, 48, 64, 96]),
    *sweep(stem, BF16, [32]),
    *sweep(stem, FP32, [16]),
    *sweep(stem, FP16, [16, 32, 64, 96], training=False),
    *sweep(deformable, FP16, [16, 32, 48, 64, 128, 256]),
    *sweep(deformable, BF16, [64]),
    *sweep(deformable, FP32, [64]),
    *sweep(dense, FP16, [8, 16, 32, 48], batch=32),
    *sweep(dense, BF16, [32, 64], batch=4),
    *sweep(pointwise, FP16, [16, 48, 64, 128], batch=1),
    *sweep(pointwise, BF16, [32, 128], batch=8),
    *(case for dtype in (FP16, BF16, FP32) for n in (1, 32) for case in sweep(head_attention, dtype, [256], batch=n)),
]


@pytest.mark.skipif(DEFAULT_TARGET != "sm_90", reason="only Hopper has wgmma")
@pytest.mark.parametrize("case", SWEEP, ids=lambda case: case.name)
def test_soundly_assembled(case):
    compile_kernel = JITFunction._do_compile
    with mock.patch.object(
        JITFunction, "_do_compile", lambda f, *args: compile_kernel(f, *args) if multiplies(f) else None
    ):
        launches = launches_of(lambda: launch_only(case))  # which reads the machine code
    assert any(launch.binary.uses_tensor_cores for launch in launches)


def test_the_sweep_has_every_kernel_that_multiplies():
    with dry_run() as launches:
        for case in SWEEP:
            launch_only(case)
    swept = {launch.kernel for launch in launches if multiplies(launch.kernel)}
    assert swept
    assert swept == set(filter(multiplies, all_kernels()))
