import functools
import json

import pytest
import torch
from torch.testing import assert_close

from steelblocks import create_model
from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.harness.training.transfer import transfer
from steelblocks.nn.repconv import merge_repconvs
from tests.weights import as_if_trained

GREY = torch.rand(8, 1, 64, 64, generator=torch.Generator().manual_seed(0))
STEM = {"stem": True}


def images_for(model):
    return GREY.expand(-1, model.in_channels, -1, -1)


@functools.cache
def trained(arguments):
    torch.manual_seed(1)
    model = create_model(**{"name": "yolo11n", "num_classes": 2} | json.loads(arguments))
    return Checkpoint(as_if_trained(model, images_for(model)), ["a", "b"], 64)


def start_from(source, classes=("a", "b"), **changes):
    model = create_model(**source.model.config | {"num_classes": len(classes)} | changes)
    transfer(source, model, classes, lambda: images_for(model))
    return model.eval()


@torch.no_grad()
def assert_same_function(model, source):
    assert_close(model(images_for(model)[:2])[:, :6], source.model(images_for(source.model)[:2]), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("before", "changes"),
    [
        ({}, {"repconv": True, "lwga": True, "sdep": True, "in_channels": 1}),
        ({}, {"sdep": True, "sdep_mode": "replace"}),
        ({"sdep": True, "sdep_mode": "replace", "repconv": True}, {"sdep_mode": "extra", "repconv": False}),
        ({"dlka": True, "lwga": True}, {"dlka_kernel_sizes": [7, 9], "lwga_layers": [13, 16, 19, 22]}),
        ({"adaptation": True, "adaptation_kernel_size": 3, "repconv": True}, {"adaptation_kernel_size": 7}),
        (STEM | {"stem_fusion": "add", "stem_eca": False}, {"stem_fusion": "concat", "stem_eca": True}),
        (STEM | {"stem_fusion": "edges", "in_channels": 1}, {"stem_fusion": "add", "in_channels": 3}),
        (STEM | {"stem_fusion": "edges"}, {"stem_fusion": "concat", "stem_edges": "learnable"}),
        (STEM | {"stem_fusion": "texture", "in_channels": 1}, {"stem_fusion": "concat", "in_channels": 3}),
        (STEM | {"stem_fusion": "texture"}, {"stem_fusion": "add"}),
        (STEM | {"stem_edges": "laplacian", "in_channels": 1}, {"stem_edges": "learnable", "in_channels": 3}),
        (STEM | {"stem_strided": True, "stem_eca": False}, {"stem_eca": True}),
    ],
    ids=str,
)
def test_a_model_that_can_hold_the_function_starts_from_it(before, changes):
    source = trained(json.dumps(before))
    assert_same_function(start_from(source, **changes), source)


def test_a_deeper_model_starts_from_the_function():
    source = trained('{"name": "yolo11m"}')
    assert_same_function(start_from(source, name="yolo11l"), source)


@pytest.mark.parametrize("repconv", [False, True])
def test_merged_filters_keep_their_function_in_training_too(repconv):
    model = create_model("yolo11n", 2, repconv=True)
    merge_repconvs(as_if_trained(model, images_for(model)))
    source = Checkpoint(model, ["a", "b"], 64)
    tuned, inputs = start_from(source, repconv=repconv), []
    assert_same_function(tuned, source)
    unit = tuned.model[2].m[0].cv1
    hook = unit.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    tuned(images_for(tuned))
    hook.remove()
    assert_close(unit.eval()(*inputs), unit.train()(*inputs), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("gate", ["sigmoid", "product"])
def test_every_new_branch_learns(gate):
    model = start_from(trained("{}"), repconv=True, lwga=True, sdep=True, dlka=True, dlka_gate=gate).train()
    x = torch.randn(2, 128, 3, 3)
    assert_close(model.model[10].m[0].attn(x), x)
    learning = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.SGD(learning.values(), 1e-3)
    for _ in range(3):  # a zero lets the gradient through only once it has moved
        optimizer.zero_grad()
        sum(level.square().mean() for level in model(images_for(model)[:4])).backward()
        optimizer.step()
    assert [name for name, parameter in learning.items() if not parameter.grad.any()] == []


def test_classes_follow_their_names_into_a_wider_head():
    source = trained("{}")
    model = start_from(source, ["new", "b", *map(str, range(80)), "a"])
    with torch.no_grad():
        output, expected = model(images_for(model)), source.model(images_for(model))
    assert_close(output[:, [0, 1, 2, 3, -1, 5]], expected, atol=2e-3, rtol=1e-4)
    assert output[:, 4].max() < 0.01


def test_another_width_is_refused():
    with pytest.raises(ValueError, match="fit only"):
        start_from(trained("{}"), name="yolo11s")
