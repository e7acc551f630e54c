"""A saved-tensor hook need keep only the values, so no backward kernel may count on strides or alignment."""

import pytest
import torch

from steelblocks import DLKA, LWGA, RepConv, SobelStem
from tests.kernels.cases import on_triton
from tests.kernels.test_deform_conv import problem
from tests.maps import feature_map


def reversed_and_spread(x):
    """The first axis runs fastest, and junk lies between the elements."""
    storage = x.new_full((*reversed(x.shape), 2), torch.nan if x.is_floating_point() else 1)
    return storage[..., 0].permute(list(reversed(range(x.dim())))).copy_(x)


def out_of_line(x):
    """The same strides, one element past a boundary."""
    storage = x.new_zeros(x.untyped_storage().nbytes() // x.element_size() + 1)
    storage[1:] = x.as_strided([len(storage) - 1], [1], 0)
    return storage.as_strided(x.shape, x.stride(), x.storage_offset() + 1)


def gradients(function, *args):
    parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
    result = function(*args)
    return torch.autograd.grad(result, [*args, *parameters], result.detach().cos())


CALLS = {
    "repconv": lambda: (RepConv(16, 16), feature_map(2, 16, 4, 4)),
    "lwga-conv": lambda: (LWGA(16, "conv"), feature_map(3, 16, 3, 4)),
    "lwga-pooled": lambda: (LWGA(16, "pooled"), feature_map(3, 16, 3, 4)),
    "stem": lambda: (SobelStem(3, 16), feature_map(2, 3, 13, 21)),
    "dlka": lambda: (DLKA(16, (3, 3), zero_offsets=False), feature_map(1, 16, 4, 4)),
    "dense-deformable": lambda: problem((1, 16, 4, 4), 16),
}


@pytest.mark.parametrize("hook", [reversed_and_spread, out_of_line])
@pytest.mark.parametrize("name", CALLS)
@on_triton
def test_gradients_survive_a_hook(device, name, hook):
    with torch.device(device):
        function, *args = CALLS[name]()
    expected = gradients(function, *args)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, hook):
        actual = gradients(function, *args)
    largest = max(gradient.abs().max().item() for gradient in expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * largest)
