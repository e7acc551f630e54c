"""What frameworks do with modules: recompute, copy, pickle, build without memory, and re-parameterise."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from steelblocks import RepConv, create_model
from tests.hosts.model import assert_same, every_block, images, step


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    model, x = every_block(), images().requires_grad_()
    actual = step(model, x, partial(checkpoint, model, use_reentrant=reentrant))
    assert_same(actual[:2], step(every_block(), x)[:2])  # BatchNorm sees the batch twice, here as anywhere


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"])
@pytest.mark.parametrize("build", [every_block, lambda: create_model("efas-yolo-n", 2).eval()], ids=["blocks", "efas"])
@torch.no_grad()
def test_a_copy_made_after_a_call_is_equal_and_independent(build, duplicate):
    model, x = build(), images(1, 32, 64)
    expected = model(x)
    twin = duplicate(model)
    assert torch.equal(twin(x), expected)
    for parameter in twin.parameters():
        parameter.add_(0.01)
    assert not torch.equal(twin(x), expected)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_meta_device(assign):
    real, x = every_block(), images()
    model = copy.deepcopy(real).to("meta")
    output = model.train()(x.to("meta"))
    output.sum().backward()
    assert (output.shape, output.device.type) == (real(x).shape, "meta")
    model.zero_grad()
    (model if assign else model.to_empty(device="cpu")).load_state_dict(real.state_dict(), assign=assign)
    assert torch.equal(model.eval()(x), real(x))


def test_a_detector_built_on_the_meta_device_needs_only_its_state_dict():
    config, x = (
        {"name": "efas-yolo-n", "num_classes": 2, "dlka": True, "lwga": True, "repconv": True},
        images(1, 32, 64),
    )
    real = create_model(**config).eval()
    with torch.device("meta"):
        model = create_model(**config).eval()
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    model.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert torch.equal(model(x), real(x))


def test_timm_reparameterize_model():
    model, x = every_block(), images()
    merged = pytest.importorskip("timm.utils").reparameterize_model(model)
    assert [[m.merged is None for m in each if isinstance(m, RepConv)] for each in (model, merged)] == [[True], [False]]
    assert_same(merged(x), model(x))


def test_sync_batch_norm_is_called_in_every_block():
    x, called = images(), set()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(every_block())
    assert_same(step(model, x), step(every_block(), x))
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: called.add(module)):
        model(x)
    norms = {module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)}
    assert norms
    assert norms <= called
