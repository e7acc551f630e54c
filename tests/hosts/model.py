"""A small model that holds every block, as a user's might."""

import torch
from torch import nn
from torch.testing import assert_close

from steelblocks import DLKA, ECA, LWGA, SDEP, ConvBnAct, RepConv, SobelStem
from tests.weights import as_if_trained


def images(n=2, height=18, width=22):
    return torch.rand(n, 3, height, width)


def every_block():
    """In evaluation mode, and the same on every call."""
    torch.manual_seed(0)
    blocks = [SobelStem(3, 16), RepConv(16, 16), DLKA(16, (3, 3)), LWGA(16, "conv"), LWGA(16, "pooled")]
    blocks += [LWGA(16, "full"), ECA(16), SDEP(16), ConvBnAct(16, 4)]
    return as_if_trained(nn.Sequential(*blocks), images())


def step(model, x, call=None):
    """The output, the gradients and the buffers after a training pass through `call`, or through the model."""
    model.train().zero_grad()
    output = (call or model)(x)
    output.square().mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert all(gradient is not None for gradient in gradients.values())
    return output.detach(), gradients, dict(model.named_buffers())


def assert_same(actual, expected):
    assert_close(actual, expected, atol=2e-5, rtol=1e-3)
