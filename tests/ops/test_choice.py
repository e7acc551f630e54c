"""Which back end serves a call, and the reason that it gives."""

import subprocess
import sys

import pytest
import torch

from steelblocks import backends, use_backend
from steelblocks.ops import conv, gate, max_pool
from steelblocks.ops.lwga import pool, selective_kernel
from steelblocks.ops.operation import OPERATIONS
from tests.maps import feature_map


def convolution(x=None, weight=(8, 8, 1, 1), padding=0, groups=1, activation="none", bias=None):
    x = feature_map(1, 8, 4, 4, grad=False) if x is None else x
    tensors = x, torch.ones(weight, dtype=x.dtype, device=x.device), bias, None
    return tensors, {"window": (1, 1, padding, padding, 1, 1), "groups": groups, "activation": activation}


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: convolution(torch.ones(1, 8, 4, 4).double()), "reference: the kernels take fp32, fp16 and bf16"),
        (lambda: convolution(torch.ones(0, 8, 4, 4)), "the input is empty"),
        (lambda: convolution(torch.ones(1, 8, 4, 4, device="meta")), "no kernels for meta tensors"),
        (lambda: convolution(torch.ones(1, 8, 4, 4).half()), "reference; not cpu: the kernels take fp32"),
        (lambda: convolution(feature_map(1, 8, 4, 4), activation="silu"), "an activation's input"),
        (lambda: convolution(bias=torch.ones(3)), "another shape"),
        (lambda: convolution(padding=30), "dwarf the map"),
        (lambda: convolution(weight=(8, 2, 1, 1), groups=4), "fewer than 4 channels"),
        (lambda: convolution(feature_map(1, 8, 4, 4), (8, 4, 1, 1), groups=2), "have a backward pass"),
    ],
)
def test_a_refused_call_says_why(call, reason):
    tensors, options = call()
    assert conv.operation.backend(*tensors, **options) == "reference"
    assert conv.operation.by_kernel(*tensors, **options) is None
    assert reason in conv.operation.explain(*tensors, **options)


def test_a_call_that_the_first_choice_takes_needs_no_reason():
    tensors, options = convolution()
    assert conv.operation.explain(*tensors, **options) == "cpu"
    torch.testing.assert_close(conv.operation.by_kernel(*tensors, **options), torch.conv2d(*tensors[:2]))
    with use_backend("reference"):
        assert "the back end 'reference'" in conv.operation.explain(*tensors, **options)


def test_a_missing_kernel_a_failed_one_and_a_missing_backward_pass(monkeypatch):
    x = feature_map(1, 8, 4, 4)
    assert selective_kernel.operation.explain(x) == "reference; not cpu: it has no kernel for this operation"
    assert max_pool.operation.explain(x) == "reference; not cpu: the kernels have no backward pass"
    monkeypatch.setattr(backends, "failed", {("cpu", "gate"): "planted"})
    backends._candidates.cache_clear()
    try:
        assert gate.operation.explain(x, x, x) == "reference; not cpu: planted"
        assert pool.operation.explain(x) == "cpu"
    finally:
        backends._candidates.cache_clear()


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_no_helper_in_a_back_end_hides_an_operation(backend):
    """Modules are found by their last name, in any of the back end's folders."""
    pytest.importorskip(backends.PACKAGES[backend], exc_type=ImportError)
    names = [operation.name for operation in OPERATIONS.values() if backends.has_kernels(backend, operation.name)]
    assert {"conv", "gate", "attention", "sobel_stem"} <= set(names)
    assert all(callable(backends.kernels_of(backend, name).forward) for name in names)


def test_a_back_end_that_is_first_loaded_while_compiling_can_refuse():
    code = """
import torch
from steelblocks.ops.conv import conv2d

def record(graph, inputs):
    print(graph.code.count("ops.steelblocks.conv"))
    return graph

def two_layers(x, weight):
    return conv2d(conv2d(x, weight), weight, padding=(30, 30))

compiled = torch.compile(two_layers, backend=record, fullgraph=True)
for _ in range(2):
    compiled(torch.ones(1, 4, 2, 2), torch.ones(4, 4, 1, 1))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "1\n"
