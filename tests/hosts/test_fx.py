"""torch.fx, and torchvision's feature extractor, which is built on it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor, get_graph_node_names

from steelblocks import ConvBnAct, RepConv, backends, create_model, deploy, explain
from tests.hosts.model import assert_same, every_block, images, step
from tests.weights import as_if_trained


def detector():
    torch.manual_seed(0)
    return as_if_trained(create_model("efas-yolo-n", 2, dlka=True, lwga=True, repconv=True), images(2, 64, 96))


def served(model, x):
    with backends.recording() as record:
        model(x)
    return record


@pytest.mark.parametrize("index", [None, *range(9)], ids=lambda index: "nested" if index is None else f"root-{index}")
def test_a_traced_block_is_the_block(index):
    def build():
        return every_block() if index is None else every_block()[index]

    x, model = torch.rand(2, 16, 9, 11) if index else images(), build()
    traced = symbolic_trace(model)
    assert list(traced.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(traced.parameters(), model.parameters(), strict=True))
    assert served(traced, x) == served(model, x)
    for twin in (copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert torch.equal(twin(x), model(x))
        assert_close(step(twin, x), step(build(), x), rtol=0, atol=0)
    deployed = deploy(traced)
    assert_same(deployed(x), model(x))
    assert explain(deployed).splitlines()[0] == explain((own := deploy(model), own(x))[0]).splitlines()[0]


def test_each_block_is_one_node_that_calls_it():
    model, x = every_block(), images()
    traced = symbolic_trace(model)
    assert [(node.op, node.target) for node in traced.graph.nodes][1:-1] == [("call_module", str(i)) for i in range(9)]
    expected = model(x)
    traced.get_submodule("1").reparameterize()
    assert_same(traced(x), expected)


class Doubled(RepConv):
    def forward(self, x):
        return 2 * super().forward(x + 1, x)


class OnABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = ConvBnAct(4, 4)
        self.register_buffer("grid", torch.rand(2, 4, 5, 5))

    def forward(self, x):
        return x + self.block(self.grid)


def hooked():
    model = nn.Sequential(RepConv(4, 4))
    model[0].register_forward_hook(lambda module, args, output: output + 1)
    return model


@pytest.mark.parametrize("build", [lambda: Doubled(4, 4), lambda: nn.Sequential(Doubled(4, 4)), hooked, OnABuffer])
def test_subclasses_hooks_and_constant_inputs_count_once_and_follow_the_weights(build):
    model, x = build().eval(), torch.rand(2, 4, 5, 5)
    traced = symbolic_trace(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1)
    assert torch.equal(traced(x), model(x))


def test_a_traced_root_takes_its_skip():
    block, x = ConvBnAct(4, 4).eval(), torch.rand(2, 4, 5, 5)
    assert torch.equal(symbolic_trace(block)(x, 2 * x), block(x, 2 * x))


@pytest.mark.parametrize("build", [detector, lambda: create_model("yolo11n", 2).eval()])
def test_a_traced_detector_follows_its_mode_and_checks_its_images(build):
    model, x = build(), images(2, 64, 64)
    traced = pickle.loads(pickle.dumps(symbolic_trace(model)))
    assert_same(deploy(traced)(x), model(x))
    for training in (False, True):
        assert_same(traced.train(training)(x), model.train(training)(x))
    with pytest.raises(ValueError, match="multiples of 32"):
        traced(images())


def test_extracted_features_are_what_hooks_see():
    model, x, seen = detector(), images(2, 64, 64), {}
    names = ["model.0", "model.2.m.0.cv2", "model.4", "model.9", "model.10.m.0.attn", "model.15.sdep", "model.16.lwga"]
    extractor = create_feature_extractor(model, names)
    watched = copy.deepcopy(model)
    for name in names:
        watched.get_submodule(name).register_forward_hook(lambda _, args, y, name=name: seen.update({name: y}))
    for training in (False, True):
        watched.train(training)(x)
        features = extractor.train(training)(x)
        assert_same(features, seen)
    features["model.16.lwga"].square().mean().backward()
    assert model.model[0].texture.conv.weight.grad.any()


@pytest.mark.parametrize("index", range(1, 9))
def test_the_extractor_takes_a_bare_block(index):
    block, x = every_block()[index], torch.rand(2, 16, 9, 11)
    last = get_graph_node_names(block)[1][-1]
    assert torch.equal(create_feature_extractor(block, [last])(x)[last], block(x))
