"""A layer that does not fit its neighbours, as pruning by hand leaves, is an error and not a stray access."""

import copy

import pytest
import torch

from steelblocks import DLKA, LWGA, ConvBnAct, RepConv, SobelStem, use_backend
from steelblocks.ops.lwga.unpool import add_unpooled
from tests.gpusim import dry_run

BLOCKS = {
    "ConvBnAct": (lambda: ConvBnAct(8, 8), 8),
    "RepConv": (lambda: RepConv(8, 8), 8),
    "DLKA": (lambda: DLKA(8), 8),
    "LWGA-conv": (lambda: LWGA(32, "conv"), 32),
    "LWGA-pooled": (lambda: LWGA(32, "pooled"), 32),
    "SobelStem": (lambda: SobelStem(3, 16), 3),
}


def narrowed(block):
    """Copies of the block, each with one tensor that lacks a channel and keeps its strides."""
    for path, tensor in block.state_dict().items():
        for axis in range(min(tensor.dim(), 2)):
            if tensor.shape[axis] > 2:  # one channel would be broadcast
                edited = copy.deepcopy(block)
                own = edited.state_dict(keep_vars=True)[path]
                own.data = own.data.narrow(axis, 0, own.shape[axis] - 1)
                yield f"{path}[{axis}]", edited


def is_refused(block, x):
    try:
        block(x)
    except (ValueError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", BLOCKS)
def test_what_torch_refuses_reaches_no_kernel(name, training):
    make, channels = BLOCKS[name]
    block, x = make().train(training), torch.randn(2, channels, 8, 8)
    with torch.set_grad_enabled(training):
        with use_backend("reference"):
            faulty = {path: edited for path, edited in narrowed(block) if is_refused(edited, x)}
        with dry_run() as launches:
            block(x)  # whose plans must not serve the others
            assert launches
            accepted = [path for path, edited in faulty.items() if not is_refused(edited, x)]
    assert faulty
    assert not accepted, " ".join(accepted)


def test_a_pooled_map_of_another_width_is_refused():
    with dry_run(), pytest.raises(ValueError, match=r"must have shape \(2, 8, 2, 2\).*got \(2, 7, 2, 2\)"):
        add_unpooled(torch.zeros(2, 8, 4, 4), torch.zeros(2, 7, 2, 2))
