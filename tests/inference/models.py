"""Small models for the tests of `deploy`, and what the tests ask of them."""

import torch
from torch import nn

from steelblocks import deploy, explain
from tests.maps import assert_all_close
from tests.weights import as_if_trained


class Model(nn.Module):
    """Computes `function(self, *arguments)`, with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def unit(channels=8, filters=8, size=3, **options):
    options.setdefault("padding", size // 2 * options.get("dilation", 1))
    return nn.Sequential(nn.Conv2d(channels, filters, size, **options), nn.BatchNorm2d(filters))


def leaves(result):
    return [x for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


@torch.no_grad()
def deployed_and_checked(model, shape=(2, 8, 9, 10), calls=4, train=True):
    """The deployed copy, once it has given the model's results and strides on several inputs."""
    model = as_if_trained(model, torch.randn(shape)) if train else model.eval()
    fast = deploy(model)
    for _ in range(calls):
        x = torch.randn(shape)
        actual, expected = leaves(fast(x.clone())), leaves(model(x.clone()))
        assert_all_close(actual, expected)
        assert [y.stride() for y in actual] == [y.stride() for y in expected]
    return fast


def plans_of(fast):
    return list(fast._planner.plans.values())


def lines_of(fast):
    """What was made of a model that was planned whole, without the layers' names."""
    head, *lines = explain(fast).splitlines()
    assert head == "The model is planned:"
    assert plans_of(fast)[-1]._replay is not None
    return [line.partition(": ")[2] for line in lines]
