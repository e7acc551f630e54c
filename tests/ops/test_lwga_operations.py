"""The CPU kernels of LWGA's operations against their references in fp64."""

from functools import partial

import pytest
import torch

from steelblocks import use_backend
from steelblocks.ops.lwga.attention import attention
from tests.lwga_calls import attention_call, blend_call, mlp_call, pool_call, strips_call, tied_map, unpool_call
from tests.maps import LAYOUTS, assert_all_close, result_and_gradients, widened

BUILDERS = {
    "gate": partial(mlp_call, ending="gate"),
    "mlp": mlp_call,
    "strips": strips_call,
    "attention": attention_call,
    "pool": pool_call,
    "unpool": unpool_call,
    "blend": blend_call,
}
each_operation = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def check(call, *tensors, tolerance=2e-5, layout="channels_last"):
    with use_backend("cpu"):
        assert call.operation.backend(*tensors, **call.options) == "cpu"
        actual = result_and_gradients(call, *tensors, layout=layout)
    assert_all_close(actual, result_and_gradients(call, *widened(*tensors)), tolerance)


@each_operation
@pytest.mark.parametrize("shape", [(5, 4, 1, 4), (5, 8, 5, 1), (3, 12, 2, 7), (2, 20, 19, 23), (1, 72, 9, 8)], ids=str)
def test_equals_the_reference(instruction_set, build, shape):
    check(*build(shape))


@each_operation
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(build, layout):
    check(*build((2, 8, 7, 5), layout=layout), layout=layout)


@each_operation
def test_float16(build):
    check(*build((2, 8, 7, 5), dtype=torch.float16), tolerance=1e-3)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((2, 8, 7, 5), "contiguous"), ((3, 20, 19, 23), "sliced"), ((1, 72, 9, 7), "channels_last")],
    ids=str,
)
def test_bfloat16(instruction_set, name, shape, layout):
    """One rounding of each result, unless a network also rounds the operands of up to four products in a row."""
    roundings = 4 if name in ("gate", "mlp") else 1.01
    check(*BUILDERS[name](shape, dtype=torch.bfloat16, layout=layout), tolerance=roundings * 2**-8, layout=layout)


@each_operation
def test_bfloat16_maps_are_not_copied(build):
    call, *tensors = build((2, 8, 30, 30), dtype=torch.bfloat16)
    result = call(*tensors)
    grad = torch.ones_like(result)
    with torch.profiler.profile() as profile:
        torch.autograd.grad(call(*tensors), [x for x in tensors if x is not None and x.requires_grad], grad)
    assert "aten::_to_copy" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("build", [strips_call, pool_call, unpool_call, blend_call])
def test_the_first_of_equal_maxima_wins(instruction_set, build):
    check(*build((3, 20, 35, 22), make=tied_map))


@pytest.mark.parametrize("name", ["gate", "mlp", "strips"])
@pytest.mark.parametrize("settings", [{"batch": False}, {"learns": False}, {"grad": False}], ids=str)
def test_given_statistics_and_frozen_arguments(name, settings):
    check(*BUILDERS[name]((2, 8, 7, 5), **settings))


@pytest.mark.parametrize("batch", [True, False])
def test_mlp_with_its_outer_norm_and_skip(instruction_set, batch):
    call, *tensors = mlp_call((2, 12, 11, 13), "skip", batch)
    assert call.operation.backend(*tensors, **call.options) == "reference"  # which has the gradients
    with torch.no_grad():
        assert call.operation.backend(*tensors, **call.options) == "cpu"
        assert_all_close([call(*tensors)], [call(*widened(*tensors))])


@pytest.mark.parametrize("skip_dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_mlp_with_a_skip_in_bfloat16(instruction_set, skip_dtype):
    call, *tensors = mlp_call((2, 12, 11, 13), "skip", False, dtype=torch.bfloat16)
    tensors[-5] = tensors[-5].to(skip_dtype)
    assert_all_close([call(*tensors)], [call(*widened(*tensors))], 2 * 2**-8)


@pytest.mark.parametrize(("ending", "shape"), [("gate", (1, 4, 700, 660)), ("none", (1, 4, 500, 460))])
def test_mlp_whose_hidden_map_is_too_large_to_keep(ending, shape):
    check(*mlp_call(shape, ending), tolerance=5e-5)


@pytest.mark.parametrize("spread", [6.0, 30.0])
def test_attention_with_sharp_logits(instruction_set, spread):
    check(*attention_call((2, 8, 7, 9), spread=spread), tolerance=1e-5 * spread**2)


def test_attention_is_pytorchs():
    qkv = torch.randn(2, 24, 3, 5)
    heads = qkv.flatten(2).unflatten(1, (3, 2, 4)).permute(1, 0, 2, 4, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(2, 3).reshape(2, 8, 3, 5)
    torch.testing.assert_close(attention(qkv), expected)


@pytest.mark.parametrize("name", ["gate", "mlp", "pool", "unpool", "blend"])
def test_nan_reaches_what_it_does_in_the_reference(instruction_set, name):
    call, *tensors = BUILDERS[name]((2, 8, 12, 10), **({"batch": False} if name in ("gate", "mlp") else {}))
    tensors[0].detach()[0, 3, 5, 6] = torch.nan
    torch.testing.assert_close(call(*tensors), call(*widened(*tensors)).float(), equal_nan=True, atol=1e-4, rtol=1e-4)


@each_operation
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_opcheck(build, layout):
    call, *tensors = build((2, 4, 5, 4), layout=layout)
    torch.library.opcheck(call.operation.forward_op, (tensors, "cpu"), call.options)
