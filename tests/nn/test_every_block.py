import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import steelblocks
from tests.maps import assert_all_close, feature_map
from tests.weights import as_if_trained

BLOCKS = {
    "dlka": lambda: steelblocks.DLKA(16),
    "repconv": lambda: steelblocks.RepConv(16, 16),
    "conv": lambda: steelblocks.ConvBnAct(16, 16, 3),
    "eca": lambda: steelblocks.ECA(16),
    "sdep": lambda: steelblocks.SDEP(16),
    "stem": lambda: steelblocks.SobelStem(),
    **{f"lwga-{mode}": lambda mode=mode: steelblocks.LWGA(16, mode) for mode in ("conv", "pooled", "full")},
}
pytestmark = pytest.mark.parametrize("name", BLOCKS)


def example(name, layout="channels_last"):
    return feature_map(2, 3 if name == "stem" else 16, 12, 10, layout=layout, grad=False)


@pytest.mark.parametrize("fill", [0.0, torch.nan, torch.inf, 3e38])
def test_runs_on_zeros_and_on_what_uninitialised_memory_may_hold(name, fill):
    assert BLOCKS[name]()(example(name).fill_(fill)).shape[:2] == (2, 16)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_gradients_of_a_single_image_are_the_same_when_their_graph_is_kept(name, layout):
    x = example(name, layout)[:1].requires_grad_()
    block = as_if_trained(BLOCKS[name](), example(name))
    result = block(x)
    grad = torch.randn(result.shape)
    plain = torch.autograd.grad(result, x, grad, retain_graph=True)
    assert_all_close(torch.autograd.grad(result, x, grad, create_graph=True), plain, 1e-4)


def test_the_reference_exchanges_no_value_with_the_host(name):
    """A CUDA graph could not hold that, and a GPU runs the reference around a SyncBatchNorm."""

    class NoHost(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert function.overloadpacket.__name__ not in ("lift_fresh", "_local_scalar_dense", "nonzero")
            return function(*args, **kwargs or {})

    block, x = BLOCKS[name](), example(name)
    with steelblocks.use_backend("reference"), NoHost():
        block(x).sum().backward()


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@torch.no_grad()
def test_deployed_equals_evaluation_mode_and_keeps_the_format(name, layout):
    x = example(name, layout)
    block = as_if_trained(BLOCKS[name](), x)
    results = [steelblocks.deploy(block)(x)], [block(x)]
    assert_all_close(*results)
    assert all((result.stride(1) == 1) == (layout == "channels_last") for (result,) in results)


@pytest.mark.parametrize("prepare", [lambda block: block, steelblocks.deploy], ids=["module", "deployed"])
@torch.no_grad()
def test_no_stale_weights(name, prepare):
    x = example(name)
    block = prepare(as_if_trained(BLOCKS[name](), x))
    unused = copy.deepcopy(block)
    before = block(x)
    for parameter in (*block.parameters(), *unused.parameters()):
        parameter.data.mul_(0.5)  # through .data, which no version counter sees
    assert torch.equal(block(x), unused(x))
    assert not torch.allclose(block(x), before)
