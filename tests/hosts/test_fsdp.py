"""FSDP2, whose parameters are whole only while the module that it wraps is being called."""

import copy
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from steelblocks import DLKA, SobelStem, backends, create_model
from steelblocks.nn.block import Block
from tests.hosts.model import assert_same, every_block, images, step

WRAPPINGS = {
    "root": lambda name, module: False,
    "blocks": lambda name, module: "." not in name,
    "children": lambda name, module: name.count(".") == 1,
    "grandchildren": lambda name, module: name.count(".") == 2,
    "convolutions": lambda name, module: isinstance(module, nn.Conv1d | nn.Conv2d),
    "norms": lambda name, module: isinstance(module, nn.BatchNorm2d),
    "everything": lambda name, module: True,
}


def sharded(model, is_wrapped, **options):
    mesh = init_device_mesh("cpu", (2,))
    for name, module in reversed(list(model.named_modules())):
        is_called = type(module).forward is not nn.Module.forward
        if not name or (is_called and is_wrapped(name, module)):
            fully_shard(module, mesh=mesh, **options)
    return model


def assert_same_shards(actual, expected):
    """A tensor of one row lies whole in the first process."""
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert_same({name: tensor.to_local()}, {name: expected[name].float().tensor_split(2)[dist.get_rank()]})


def mean_gradients(halves):
    return {name: (halves[0][name] + halves[1][name]) / 2 for name in halves[0]}


def check_wrappings(rank):
    """Each process normalises its own half of the batch, so the gradients are the mean of the halves'."""
    original = every_block()
    halves, x = images(4).chunk(2), images()
    twins = [copy.deepcopy(original) for _ in halves]
    with backends.recording() as kernels:
        steps = list(map(step, twins, halves))
    for wrapping, is_wrapped in WRAPPINGS.items():
        model = sharded(copy.deepcopy(original), is_wrapped)
        with backends.recording() as used:
            output, gradients, buffers = step(model, halves[rank])
        assert used == kernels or wrapping not in ("root", "blocks")
        assert_same((output, buffers), (steps[rank][0], steps[rank][2]))
        assert_same_shards(gradients, mean_gradients([own for _, own, _ in steps]))
        with torch.no_grad():
            assert_same(model.eval()(x), twins[rank].eval()(x))


def check_mixed_precision():
    policy, x = MixedPrecisionPolicy(torch.bfloat16, torch.float32), images()
    lowered = every_block()
    for parameter in lowered.parameters():
        parameter.data = parameter.data.bfloat16()
    expected = step(lowered, x.bfloat16())
    output, gradients, _ = step(sharded(every_block(), WRAPPINGS["blocks"], mp_policy=policy), x)
    assert_same(output, expected[0])
    assert_same_shards(gradients, expected[1])


def check_a_start_on_the_meta_device():
    stem, block = SobelStem(edges="learnable", device="meta"), DLKA(16, identity_start=True, device="meta")
    model = sharded(nn.Sequential(stem, block), WRAPPINGS["blocks"]).to_empty(device="cpu")
    for module in model.modules():
        if hasattr(module, "reset_parameters") and not isinstance(module, Block):
            module.reset_parameters()
    assert torch.equal(stem.edges.kernels.full_tensor(), SobelStem(edges="learnable").edges.kernels)
    seen = []
    stem.register_forward_hook(lambda module, args, output: seen.append(output))
    assert torch.equal(model(images()), *seen)


def check_a_detector():
    torch.manual_seed(0)
    model, x = create_model("efas-yolo-n", 2, dlka=True, lwga=True, repconv=True), images(2, 64, 64)
    twin = sharded(copy.deepcopy(model), lambda name, module: name.count(".") in (1, 3))
    for name, module in model.named_modules():
        if name.count(".") == 3:  # so that both fuse alike: a fresh detector magnifies any rounding
            module.register_forward_hook(lambda *_: None)
    for each in (model, twin):
        sum(level.square().mean() for level in each(x)).backward()
    gradients = [{name: p.grad for name, p in each.named_parameters() if p.requires_grad} for each in (twin, model)]
    assert_same_shards(*gradients)


def process(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=2), 2, rank)
    check_wrappings(rank)
    check_mixed_precision()
    check_a_start_on_the_meta_device()
    check_a_detector()
    dist.destroy_process_group()


def test_fully_shard(tmp_path):
    torch.multiprocessing.spawn(process, (tmp_path,), nprocs=2)
