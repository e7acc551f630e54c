"""What the blocks' constructors take: activations, eps, devices and dtypes, and how a block starts."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import skip_init
from torch.testing import assert_close

from steelblocks import DLKA, ECA, LWGA, SDEP, ConvBnAct, RepConv, SobelStem, backends, create_model, deploy, explain
from steelblocks.nn.lwga import MODES
from steelblocks.ops.activation import ACTIVATIONS
from tests.maps import assert_all_close, feature_map, result_and_gradients, widened
from tests.onnx_runtime import export, run
from tests.weights import as_if_trained

WITH_NORMS = {
    "conv": partial(ConvBnAct, 16, 16, 3),
    "repconv": partial(RepConv, 16, 16),
    "sdep": partial(SDEP, 16),
    "stem": partial(SobelStem, 16),
    "stem-learnable": partial(SobelStem, 16, edges="learnable"),
    **{f"lwga-{mode}": partial(LWGA, 16, mode) for mode in MODES},
}
IDENTITIES = {
    **{f"lwga-{mode}-identity": partial(LWGA, 16, mode, identity_start=True) for mode in MODES},
    **{f"dlka-{gate}-identity": partial(DLKA, 16, gate=gate, identity_start=True) for gate in ("sigmoid", "product")},
}
BLOCKS = WITH_NORMS | IDENTITIES | {"dlka": partial(DLKA, 16), "eca": partial(ECA, 16, 7)}


def each(blocks):
    return pytest.mark.parametrize("build", blocks.values(), ids=blocks)


def served(block, x):
    with backends.recording() as record:
        block(x)
    return record


def spoiled(model):
    for tensor in model.state_dict().values():
        tensor.fill_(77)
    return model


def seeded(function):
    torch.manual_seed(3)
    return function()


@each(BLOCKS)
def test_device_and_dtype_reach_every_tensor(build):
    tensors = build(device="meta", dtype=torch.bfloat16).state_dict()
    assert all(tensor.is_meta for tensor in tensors.values())
    assert {tensor.dtype for name, tensor in tensors.items() if "num_batches" not in name} == {torch.bfloat16}
    assert build(dtype=torch.float64)(*widened(feature_map(2, 16, 6, 7))).dtype is torch.float64


@each(BLOCKS)
def test_skip_init_draws_nothing_and_a_reset_gives_the_constructors_values(build):
    state = torch.get_rng_state()
    block = spoiled(skip_init(build.func, *build.args, **build.keywords))
    assert torch.equal(torch.get_rng_state(), state)
    seeded(block.reset_parameters)
    assert_close(block.state_dict(), seeded(build).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("order", [list, reversed], ids=["parents-first", "children-first"])
@each(BLOCKS | {"detector": partial(create_model, "efas-yolo-n", 2, dlka=True)})
def test_resetting_each_module_of_a_copy_restores_the_constant_starts(build, order):
    first, second = build().state_dict(), build().state_dict()
    model = spoiled(pickle.loads(pickle.dumps(copy.deepcopy(build()))))
    for module in order(list(model.modules())):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, first[name]) if torch.equal(first[name], second[name]) else tensor.max() < 1, name


def test_a_layer_with_a_start_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        layer = weakref.ref(DLKA(4).near.offset)
        assert layer() is None
    finally:
        gc.enable()


@each(WITH_NORMS)
def test_eps_reaches_every_norm_and_its_kernels(build):
    x = feature_map(2, 16, 9, 8)
    block = as_if_trained(build(eps=0.25), x)
    assert {norm.eps for norm in block.modules() if isinstance(norm, nn.BatchNorm2d)} == {0.25}
    for training in (False, True):
        assert served(block.train(training), x) == served(build().train(training), x)
        assert_all_close([block(x)], [copy.deepcopy(block).double()(x.double())])
    for wrong in (0, -1, float("nan"), "1e-5", None):
        with pytest.raises(ValueError, match="eps must be a positive number"):
            build(eps=wrong)


@pytest.mark.parametrize("lowered", [False, True], ids=["fp32", "autocast"])
@each(IDENTITIES)
def test_a_fresh_identity_block_returns_its_input(build, lowered):
    block, x = build(), feature_map(2, 16, 9, 8, layout="contiguous")
    with torch.autocast("cpu", enabled=lowered):
        for training, grad in ((False, False), (False, True), (True, False), (True, True)):
            with torch.set_grad_enabled(grad):
                assert torch.equal(block.train(training)(x), x)
                assert served(block, x) == served(build(identity_start=False).train(training), x)
    assert torch.equal(deploy(block)(x), x)


@each(IDENTITIES)
def test_every_parameter_of_an_identity_block_has_a_gradient_after_one_step(build):
    block, x, target = build(), feature_map(4, 16, 9, 8), torch.randn(4, 16, 9, 8)
    optimiser = torch.optim.SGD(block.parameters(), 0.1)
    for _ in range(2):
        optimiser.zero_grad()
        (block(x) - target).square().mean().backward()
        optimiser.step()
    assert [name for name, parameter in block.named_parameters() if not parameter.grad.any()] == []


@pytest.mark.parametrize("identity", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_repconv_with_each_activation(activation, identity):
    x = feature_map(2, 8, 9, 7)
    block = as_if_trained(RepConv(8, 8, activation=activation, identity=identity), x)
    assert (block.identity is not None) == identity
    exact = copy.deepcopy(block).double()

    def formula(x):
        return ACTIVATIONS[activation](exact.dense(x) + exact.point(x) + (exact.identity(x) if identity else 0))

    for training in (True, False):
        block.train(training), exact.train(training)
        assert_all_close(result_and_gradients(block, x)[:2], result_and_gradients(formula, *widened(x)))
    assert served(block, x) == {"conv": {"cpu"}, "norm_act": {"cpu"}}
    expected, deployed, usual = block(x), deploy(block), deploy(RepConv(8, 8, activation=activation))
    block.reparameterize()
    assert_all_close([block(x), deployed(x)], [expected] * 2)
    with torch.no_grad():
        assert served(block, x) == {"conv": {"cpu"}}
    usual(x)
    assert explain(deployed).splitlines()[0] == explain(usual).splitlines()[0]


@pytest.mark.parametrize("mode", MODES)
def test_lwga_with_relu_runs_on_the_same_kernels(instruction_set, mode):
    x = feature_map(2, 32, 9, 8)
    block = as_if_trained(LWGA(32, mode, activation="relu"), x)
    for training in (False, True):
        exact = copy.deepcopy(block.train(training)).double()
        assert_all_close(result_and_gradients(block, x)[:2], result_and_gradients(exact, *widened(x))[:2], 1e-4)
        assert served(block, x) == served(LWGA(32, mode).train(training), x)
    assert_all_close([deploy(block)(x)], [block.eval()(x)])
    with pytest.raises(ValueError, match="one of gelu, relu"):
        LWGA(32, activation="silu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Constant folding")
@torch.no_grad()
def test_the_options_export():
    x = torch.randn(2, 16, 9, 8)
    blocks = RepConv(16, 16, activation="relu"), RepConv(16, 16, activation="relu", identity=False), ECA(16, 9)
    model = as_if_trained(nn.Sequential(*blocks), x)
    model[1].reparameterize()
    assert_all_close([run(export(model, (x,), dynamo=False), x)], [model(x)])


def test_a_pickled_repconv_without_an_activation_has_silu():
    block, x = RepConv(4, 4).eval(), torch.randn(1, 4, 3, 3)
    expected = block(x)
    del block.activation
    assert torch.equal(block(x), expected)


@pytest.mark.parametrize("wrong", ["ReLU", nn.ReLU(), True, None, ["relu"]])
@pytest.mark.parametrize("kind", [ConvBnAct, RepConv])
def test_an_unknown_activation_is_refused(kind, wrong):
    with pytest.raises(ValueError, match=r"activation must be one of .*relu"):
        kind(4, 4, activation=wrong)
