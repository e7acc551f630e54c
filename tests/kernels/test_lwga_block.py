"""The whole LWGA block on the Triton kernels, and the plans that repeat its launches."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch

from steelblocks import LWGA, use_backend
from steelblocks.bench.workload import randomise
from steelblocks.nn.lwga import Mixer
from steelblocks.ops.lwga import MODES
from tests.kernels.cases import Case, Limits, checks_of, on_triton
from tests.maps import feature_map

FP16, BF16 = torch.float16, torch.bfloat16
each_mode = pytest.mark.parametrize("mode", MODES)


class InOnePiece(LWGA):
    """Fails if the kernels decline the whole block."""

    def forward(self, x):
        if x.dtype == torch.float64:  # the reference
            return super().forward(x)
        with mock.patch.object(Mixer, "forward", side_effect=AssertionError("the block ran in pieces")):
            return super().forward(x)


def block(channels, mode, *shape, training=True, kind=InOnePiece, weights=torch.contiguous_format, **values):
    module = kind(channels, mode).train(training).to(memory_format=weights)
    for index, norm in enumerate(m for m in randomise(module).modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.eps, norm.momentum = 0.01 * (index + 1), 0.1 * (index + 1)
    return module, feature_map(shape[0], channels, *shape[1:], **values)


def inference(name, *args, tolerance=None, large=False, limits=None, **settings):
    def build():
        module, x = block(*args, training=False, **settings)
        return module.to(x.dtype), x

    return Case(name, build, backward=False, tolerance=tolerance, large=large, limits=limits)


CASES = [
    Case("conv", partial(block, 16, "conv", 2, 5, 4, weights=torch.channels_last), tolerance=2e-4),
    Case("pooled", partial(block, 16, "pooled", 2, 4, 5, layout="contiguous"), tolerance=2e-4),
    Case("full-autocast", partial(block, 16, "full", 2, 2, 7), autocast=FP16, tolerance=2e-2),
    Case("frozen-norms", partial(block, 16, "pooled", 2, 2, 3, training=False, kind=LWGA), FP16, tolerance=2e-2),
    inference("conv-inference", 16, "conv", 1, 3, 6, layout="sliced"),
    inference("pooled-inference", 16, "pooled", 1, 1, 5, dtype=BF16, weights=torch.channels_last),
    inference("full-inference", 16, "full", 1, 2, 3, layout="contiguous"),
    Case("conv-batch", partial(block, 48, "conv", 4, 45, 38), large=True, tolerance=2e-3),
    Case("pooled-batch", partial(block, 128, "pooled", 8, 40, 40), large=True, tolerance=2e-3),
    inference(
        "full-image", 256, "full", 1, 20, 20, dtype=FP16, tolerance=5e-3, large=True, limits=Limits(architectures=[90])
    ),
]
test_interpreted, test_on_gpu, test_compiled = checks_of(CASES)


def step(module, x):
    result = module(x)
    return result.detach(), *torch.autograd.grad(result, [x, *module.parameters()], result.detach().sin())


@on_triton
def test_second_derivatives_come_from_the_reference(device):
    with torch.device(device):
        module, x = block(16, "full", 2, 1, 4, kind=LWGA)

    def curvature():
        (grad,) = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), module.local.conv.weight)[0]

    actual = curvature()
    with use_backend("reference"):
        expected = curvature()
    assert (actual - expected).norm() < 1e-2 * expected.norm()


@on_triton
def test_a_single_value_is_refused(device):
    with torch.device(device):
        module, x = block(16, "full", 1, 1, 1, kind=LWGA)
    with pytest.raises(ValueError, match="more than 1 value"):
        module(x)


@pytest.mark.gpu
@each_mode
@pytest.mark.parametrize("graphed", [False, True])
def test_a_repeated_plan_gives_the_same_bits_at_new_addresses(mode, graphed):
    """The first call goes through Triton on one stream, and later ones go straight to the kernels on several."""
    with torch.device("cuda"):
        module, x = block(32, mode, 3, 21, 18, dtype=FP16)
    twins = [(copy.deepcopy(module), x.detach().clone().requires_grad_()) for _ in range(3)]

    def run(module, x):
        with torch.autocast("cuda", FP16):
            trained = step(module.train(), x)
            with torch.no_grad():
                return *trained, module.eval()(x), *module.buffers()

    expected = run(module, x)
    for twin in twins:
        if graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                actual = run(*twin)
            graph.replay()
        else:
            actual = run(*twin)
        assert all(map(torch.equal, actual, expected))
