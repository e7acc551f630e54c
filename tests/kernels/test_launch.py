"""`Launch` reuses a binary without asking Triton, and `planned` must give it only arguments that suit that binary."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from steelblocks import use_backend
from steelblocks.kernels.launch import Launch, kernel
from steelblocks.nn.norms import normalise
from tests.gpusim import driver, emulate
from tests.gpusim.faults import Fault
from tests.kernels.cases import on_triton
from tests.maps import feature_map


def copy(source, target, step):
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4) * step))


def launched_once():
    launch = Launch(kernel(copy), (1,))
    launch(torch.zeros(8), torch.zeros(4), 1)
    return launch


def test_later_calls_skip_triton_and_follow_the_current_stream():
    with emulate(), mock.patch.object(driver.Driver, "get_current_stream", side_effect=[1, 2, 3]):
        launch = launched_once()
        with mock.patch.object(launch, "kernel"), mock.patch.object(driver._Launcher, "__call__") as launcher:
            for _ in range(2):
                launch(torch.zeros(8), torch.zeros(4), 1)
    assert [call.args[:4] for call in launcher.call_args_list] == [(1, 1, 1, 2), (1, 1, 1, 3)]


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profiler_gets_every_launch(name):
    hooks = type(getattr(triton.knobs.runtime, name))()
    hooks.add(print)
    with emulate():
        launch = launched_once()
        with (
            mock.patch.object(triton.knobs.runtime, name, hooks),
            mock.patch.object(driver._Launcher, "__call__") as launcher,
        ):
            launch(torch.zeros(8), torch.zeros(4), 1)
    assert any(argument is hooks for argument in launcher.call_args.args)


def test_a_binary_outlives_its_place_in_tritons_cache():
    with emulate() as launches:
        launch = launched_once()
        (cache, *_), *_ = launch.kernel.device_caches.values()
        key, compiled = cache.popitem()
        compiled = weakref.ref(compiled)
        gc.collect()
        assert compiled() is not None
        cache[key] = compiled()  # for the emulator to unload
        launch(torch.zeros(8), torch.zeros(4), 1)
    assert len(launches) == 2


def test_a_new_device_never_brings_back_tritons_own_compiler():
    """Not even for a moment, in which another thread would get the unsound assembler."""
    declared = kernel(copy)
    with emulate():
        triton.JITFunction.create_binder(declared)
    assert declared.compile is declared._compile


@pytest.mark.parametrize(
    ("source", "step", "message"),
    [
        (torch.zeros(8).half(), 1, "is torch.float16"),
        (torch.zeros(8), 2, "the constant 1"),
        (torch.zeros(8)[1:], 1, "a multiple of 16"),
    ],
)
def test_the_emulator_refuses_a_stale_binary(source, step, message):
    with emulate(), pytest.raises(Fault, match=message):
        launched_once()(source, torch.zeros(4), step)


@on_triton
def test_a_plan_serves_only_its_own_kind_of_call(device):
    def step(norm, x):
        y = normalise([x], [norm], "silu")
        return y, torch.autograd.grad(y, [x, *norm.parameters()], x.detach().cos())

    with torch.device(device):
        norm, wide = torch.nn.BatchNorm2d(4), feature_map(2, 8, 3, 5)
        maps = [wide[:, :4], wide[:, 1:5], wide[:1, :4], feature_map(2, 4, 3, 5, layout="contiguous")]
    for x, training in 2 * [*((x, True) for x in maps), (maps[0], False)]:
        actual = step(norm.train(training), x)
        with use_backend("reference"):
            torch.testing.assert_close(actual, step(norm, x), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests then use the real driver")
def test_tritons_own_launcher_passes_what_the_emulator_does(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.gpusim.stub_driver", tmp_path], cwd=Path(__file__).parents[2], check=True
    )
