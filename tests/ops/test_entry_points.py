"""How the extension matches and checks a call's arguments."""

import gc
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F

from steelblocks.cpu import native
from steelblocks.cpu.norm_act import BatchNorm, Branch
from steelblocks.ops.joined_conv import operation as joined_conv
from steelblocks.ops.window import Window
from tests.maps import feature_map

WINDOW = Window(stride_y=2, stride_x=1, padding_y=0, padding_x=1, dilation_y=1, dilation_x=1)


@pytest.fixture
def x():
    return feature_map(2, 4, 6, 5, grad=False)


@pytest.fixture
def pooling(x):
    result = feature_map(2, 4, 3, 5, grad=False)
    return {"input": x, "result": result, "rows": 2, "columns": 3, "window": WINDOW}


def is_pooled(pooling):
    return torch.equal(pooling["result"], F.max_pool2d(pooling["input"], (2, 3), (2, 1), (0, 1)))


def test_arguments_and_fields_are_matched_by_name_not_by_place(pooling):
    backwards = namedtuple("Backwards", WINDOW._fields[::-1])(*WINDOW[::-1])
    not_interned = {"".join(name): value for name, value in reversed((pooling | {"window": backwards}).items())}
    native.max_pool_forward(**not_interned)
    assert is_pooled(pooling)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"colums": 3}, "unknown argument colums"),
        ({"rows": 2.0}, "rows must be an integer, not float"),
        ({"rows": torch.tensor(2)}, "rows must be an integer, not Tensor"),
        ({"input": 1}, "input must be a tensor or None, not int"),
        ({"window": tuple(WINDOW)}, "window must be a NamedTuple, not tuple"),
        ({"window": WINDOW._replace(padding_x=None)}, "window.padding_x must be an integer, not NoneType"),
        ({"window": namedtuple("Short", WINDOW._fields[:-1])(*WINDOW[:-1])}, "missing argument window.dilation_x"),
        ({"window": namedtuple("Long", [*WINDOW._fields, "size"])(*WINDOW, 3)}, "unknown argument window.size"),
    ],
)
def test_a_wrong_argument_is_named(pooling, change, message):
    with pytest.raises(TypeError, match=f"^max_pool_forward: {message}$"):
        native.max_pool_forward(**pooling | change)


def test_every_argument_must_be_given_and_by_name(pooling):
    with pytest.raises(TypeError, match="must be given by name"):
        native.max_pool_forward(*pooling.values())
    with pytest.raises(TypeError, match="missing argument input"):
        native.max_pool_forward()
    del pooling["rows"]
    with pytest.raises(TypeError, match="missing argument rows"):
        native.max_pool_forward(**pooling)


def test_a_list_is_checked_item_by_item(x):
    good = Branch(x, BatchNorm(torch.ones(4), torch.zeros(4), None, None, 1e-5))
    others = {"statistics": torch.empty(2, 2, 4), "activation": 0, "skip": None, "result": torch.empty_like(x)}
    for branches, error, message in [
        ([good, Branch(x, good.norm._replace(eps="small"))], TypeError, r"branches\[1\].norm.eps must be a number"),
        ([good, Branch(None, good.norm)], ValueError, "input is None"),
        (x, TypeError, "branches must be a list"),
        ([], ValueError, "one to three branches"),
        ([good] * 4, ValueError, "one to three branches"),
    ]:
        with pytest.raises(error, match=message):
            native.norm_act_forward(branches=branches, **others)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, :2], "has the wrong shape"),
        (lambda x: x.contiguous(), "must be channels-last"),
        (lambda x: x[:, :, :1].expand_as(x), "must be channels-last"),
        (lambda x: x.double(), "has the wrong dtype"),
        (lambda x: x.to("meta"), "is on the wrong device"),
        (lambda x: None, "is None"),
    ],
)
def test_a_tensor_is_checked_before_it_is_used(x, change, message):
    with pytest.raises(ValueError, match=f"gate_forward: value {message}"):
        native.gate_forward(skip=x, value=change(x), logits=x, result=torch.empty_like(x))


def test_an_observed_call_can_be_replayed_and_keeps_its_tensors(pooling):
    calls = native.Calls()
    native.observe(lambda name, arguments: calls.append(name, **arguments))
    try:
        native.max_pool_forward(**pooling | {"input": pooling["input"].clone()})
    finally:
        native.observe(None)
    gc.collect()
    pooling["result"].zero_()
    calls()
    assert is_pooled(pooling)


def test_a_joined_convolution_takes_any_number_of_parts():
    parts = [feature_map(2, channels, 4, 6, grad=False) for channels in range(1, 8)]
    tensors, options = (*parts, torch.randn(5, 28, 1, 1), None), {"scales": [1] * 7, "activation": "none"}
    assert joined_conv.backend(*tensors, **options) == "cpu"
    torch.testing.assert_close(joined_conv(*tensors, **options)[0], F.conv2d(torch.cat(parts, 1), tensors[-2]))
