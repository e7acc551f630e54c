"""The checks in cases.py can fail."""

import pytest
import torch
import triton.language as tl

from steelblocks import backends
from steelblocks.kernels.launch import kernel
from tests.gpusim import binary
from tests.kernels.cases import Case, Limits, compare, hold_to, launches_of


@kernel
def _double(x, result, count: tl.int32, factor):
    index = tl.arange(0, 128)
    tl.store(result + index, tl.load(x + index, index < count) * factor, index < count)


def doubling(count=128, factor=2.0, then=lambda: None):
    def double(x):
        if backends.choice.name == "reference" or count is None:
            return 2 * x
        result = torch.empty_like(x)
        _double[(1,)](x, result, count, factor)
        then()
        return result

    return Case("", lambda: (double, torch.randn(128)), backward=False)


def give_up():
    backends.give_up("triton", "double", backends.KernelError("planted"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"factor": 2.0001}, "output 0 is off by"),
        ({"count": 127}, "off by nan"),
        ({"count": None}, "no Triton kernel was launched"),
        ({"then": give_up}, "plain PyTorch"),
    ],
)
def test_compare_fails(fault, message):
    compare(doubling(), "cpu")
    with pytest.raises((AssertionError, backends.FallbackWarning), match=message):
        compare(doubling(**fault), "cpu")


def test_compare_reads_the_machine_code(monkeypatch):
    monkeypatch.setattr(binary.Binary, "miscompiled", property(lambda self: ["planted"]))
    with pytest.raises(AssertionError, match="_double is miscompiled: planted"):
        compare(doubling(), "cpu")


@pytest.mark.parametrize(
    "limits",
    [Limits(registers=4), Limits(vectors=["_double"]), Limits(tensor_cores=["_double"]), Limits(vectors=["_x"])],
)
def test_limits_fail(limits):
    launches = launches_of(lambda: _double[(1,)](torch.empty(128), torch.empty(128), 128, 2.0))
    hold_to(Limits(), launches)
    with pytest.raises(AssertionError):
        hold_to(limits, launches)
