"""Where a kernel cannot serve, the reference does, with one warning."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import triton

from steelblocks import RepConv, backends, kernels, use_backend
from tests.gpusim import emulate
from tests.maps import feature_map


def two_steps(block, compiled=False):
    run = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
    torch.manual_seed(1)
    x = feature_map(2, 6, 7, 5)
    for _ in range(2):
        y = run(x)
        y.backward(y.detach().cos())
    return [y, x.grad, *(parameter.grad for parameter in block.parameters()), *block.buffers()]


@contextlib.contextmanager
def warns_once(cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = [str(warning.message) for warning in caught if warning.category is backends.FallbackWarning]
    assert cause in message


def assert_trains_as_the_reference(cause, compiled=False):
    block = RepConv(6, 6)
    with use_backend("reference"):
        expected = two_steps(copy.deepcopy(block))
    with warns_once(cause):
        actual = two_steps(block, compiled)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["sm_75", "gfx942"])
def test_on_a_gpu_that_the_kernels_are_not_for(target):
    with emulate(target) as launches, backends.recording() as served:
        assert_trains_as_the_reference(f"this one is {target}")
    assert not launches
    assert set().union(*served.values()) == {"reference"}


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_ampere_and_later_are_served(target):
    with emulate(target):
        assert kernels.unsupported_reason(-1) is None


@contextlib.contextmanager
def failing_to_compile(name):
    compile_kernel = triton.compile

    def compile_others(source, **options):
        if source.name == name:
            raise RuntimeError("a planted failure")
        return compile_kernel(source, **options)

    kernel = getattr(kernels.norm_act_passes, name)
    with mock.patch.object(triton, "compile", compile_others), mock.patch.dict(kernel.device_caches, clear=True):
        yield


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["norm_act_moments", "norm_act_forward", "norm_act_sums", "norm_act_backward"])
def test_when_a_kernel_does_not_compile(name, compiled):
    """The running statistics move once a step, whichever launch is the first to fail."""
    torch.compiler.reset()
    with emulate(), failing_to_compile(name):
        assert_trains_as_the_reference("a planted failure", compiled)
        assert backends.failed.keys() == {("triton", "norm_act")}


def test_when_a_kernel_does_not_fit():
    with (
        emulate(),
        mock.patch("triton.compiler.compiler.max_shared_mem", return_value=0),
    ):
        assert_trains_as_the_reference("OutOfResources")
