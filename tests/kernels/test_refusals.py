"""The Triton back end's limits give their reasons, and torch.compile can trace each of them."""

import re

import pytest
import torch

from steelblocks import LWGA, SobelStem
from steelblocks.bench import probes
from steelblocks.ops import conv
from tests.gpusim import emulate
from tests.maps import feature_map


def test_a_refused_convolution_says_why():
    x, weight, bias = feature_map(1, 8, 4, 4, grad=False), torch.ones(8, 8, 1, 1), torch.ones(8)

    def explain(weight, bias):
        return conv.operation.explain(x, weight, bias, None, window=(1, 1, 0, 0, 1, 1), groups=1, activation="none")

    with emulate():
        assert explain(weight, bias) == "triton"
        assert explain(weight, None) == "reference; not triton: there is nothing to fuse with the convolution"
        assert explain(weight.half(), bias).endswith("differ in dtype or device")
        assert explain(weight.requires_grad_(), bias).endswith("no backward pass")


@pytest.mark.parametrize(
    ("build", "channels", "name", "is_taken"),
    [
        (lambda: probes.Convolution(8), 8, "conv", True),
        (lambda: probes.JoinedConvolution(8), 8, "joined_conv", True),
        (lambda: LWGA(16, "conv"), 16, "selective_kernel", True),
        (lambda: LWGA(1040, "conv"), 1040, "selective_kernel", False),
        (lambda: SobelStem(3), 3, "sobel_stem", True),
        (lambda: SobelStem(4), 4, "sobel_stem", False),
    ],
)
@torch.no_grad()
def test_a_compiled_block_keeps_to_the_limits(build, channels, name, is_taken):
    operators = []

    def record(graph, inputs):
        operators.extend(re.findall(r"ops\.steelblocks\.(\w+)", graph.code))
        return lambda *_: [None]

    torch.compiler.reset()
    with emulate():
        torch.compile(build().eval(), fullgraph=True, backend=record)(feature_map(1, channels, 4, 4, grad=False))
    assert operators
    assert (name in operators) == is_taken
