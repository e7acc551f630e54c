"""The pieces that the kernels share, and the checks that stand in for a GPU."""

import importlib
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from steelblocks import kernels
from steelblocks.kernels import statistics
from steelblocks.kernels.activation import activate, derivative
from steelblocks.kernels.dot import conv_precision, dot, matmul_precision
from steelblocks.kernels.statistics import add_distances, start_distances, store_moments
from steelblocks.ops import norm_act
from steelblocks.ops.activation import ACTIVATION_CODES, ACTIVATIONS
from tests.kernels.cases import on_triton
from tests.maps import laid_out


@triton.jit
def _activation(x, values, derivatives, KIND: tl.constexpr):
    index = tl.arange(0, 256)
    tl.store(values + index, activate(tl.load(x + index), KIND))
    tl.store(derivatives + index, derivative(tl.load(x + index), KIND))


@pytest.mark.parametrize("name", ACTIVATIONS)
@on_triton
def test_activations_and_derivatives(device, name):
    x = torch.cat([torch.linspace(-12, 12, 252), torch.tensor([-1e4, -100, 100, 1e4])]).to(device)
    values, derivatives = torch.empty_like(x), torch.empty_like(x)
    _activation[(1,)](x, values, derivatives, ACTIVATION_CODES[name])
    expected, expected_derivatives = torch.func.jvp(ACTIVATIONS[name], (x,), (torch.ones_like(x),))
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(derivatives, expected_derivatives)


@triton.jit
def _product(a, b, result, PRECISION: tl.constexpr):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(result + index, dot(tl.load(a + index), tl.load(b + index), None, a.dtype.element_ty, PRECISION))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on_triton
def test_dot_accumulates_in_fp32(device, dtype):
    a, b = torch.randn(2, 16, 16, device=device).to(dtype)
    result = torch.empty(16, 16, device=device)
    _product[(1,)](a, b, result, matmul_precision())
    torch.testing.assert_close(result, (a.double() @ b.double()).float())


@on_triton
def test_dot_rounds_to_tf32(device):
    """Truncating would drop the last two bits of 1 + 3·2⁻¹², which round up to 2⁻¹⁰."""
    a, result = torch.full((16, 16), 1 + 3 * 2**-12, device=device), torch.empty(16, 16, device=device)
    _product[(1,)](a, -torch.eye(16, device=device), result, "tf32")
    assert torch.equal(result, torch.full_like(a, -1 - 2**-10))


@pytest.mark.parametrize(("allowed", "expected"), [(True, "tf32"), (False, "tf32x3")])
def test_precision_follows_torch(allowed, expected):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert conv_precision() == expected
    torch.backends.cuda.matmul.allow_tf32 = allowed
    precision = matmul_precision()
    torch.backends.cuda.matmul.allow_tf32 = False
    assert precision == expected


def assert_accurate(actual, x):
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(actual[0].double(), mean, rtol=2e-7, atol=0)
    torch.testing.assert_close(actual[1].double(), variance, rtol=1e-5, atol=0)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous", "sliced"])
@on_triton
def test_statistics_far_from_zero(device, layout):
    maps = [laid_out(torch.randn(3, 9, 37, 31, device=device) * 0.1 + mean, layout) for mean in (100, -7)]
    ones = torch.ones(9, device=device)
    tensors = [tensor for x in maps for tensor in (x, ones, ones, None, None)]
    actual, again = (norm_act.operation(*tensors, None, eps=[0.1] * 2, activation="none")[1] for _ in range(2))
    assert torch.equal(actual, again)
    for rows, x in zip(actual, maps, strict=True):
        assert_accurate(rows, x)


@triton.jit
def _moments(x, moments, pixels):
    channel, pixel = tl.arange(0, 4), tl.program_id(0) * 128 + tl.arange(0, 64)
    sums = start_distances(
        tl.load(x + pixel[:, None] * 4 + channel[None, :], (pixel < pixels)[:, None]), pixel < pixels
    )
    for _ in range(2):
        values = tl.load(x + pixel[:, None] * 4 + channel[None, :], (pixel < pixels)[:, None], float("nan"))
        sums = add_distances(sums, values, pixel < pixels)
        pixel += 64
    store_moments(moments, tl.program_id(0), channel, 4, sums)


@on_triton
def test_moments_gathered_by_a_kernel(device):
    x = laid_out(torch.randn(1, 4, 50, 41, device=device) * 0.1 + 100, "channels_last")
    moments = statistics.empty_moments(x, 17, 4)
    _moments[(17,)](x, moments, 50 * 41)
    assert_accurate(statistics.finish_moments(moments), x)


@pytest.mark.parametrize("parts", [1, 40, 300])
@on_triton
def test_sum_parts(device, parts):
    partials = torch.randn(parts, 3, 7, device=device)
    torch.testing.assert_close(statistics.sum_parts(partials), partials.double().sum(0).float())


def test_the_back_end_is_missing_where_triton_cannot_build(monkeypatch, tmp_path):
    """As in a container that has a GPU and no C compiler. The reference then serves, with a warning."""
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(triton.runtime, "driver", type(triton.runtime.driver)())
    with (
        mock.patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True),
        pytest.raises(ImportError, match=r"needs GCC or Clang.*no-compiler"),
    ):
        importlib.reload(kernels)
