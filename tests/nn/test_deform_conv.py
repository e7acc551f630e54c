"""DeformConv2d, accelerate and DLKA."""

import numpy as np
import pytest
import torch
import torchvision

from steelblocks import DLKA, DeformConv2d, accelerate, deform_conv2d
from tests.maps import assert_all_close, feature_map, result_and_gradients
from tests.plain import dlka as plain
from tests.weights import as_if_trained


@pytest.mark.parametrize("arguments", [(4, 6, 3), (4, 6, (2, 3), 2, (1, 0), 1, 2, False)])
def test_starts_as_torchvisions_does(arguments):
    states = []
    for kind in (DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(0)
        states.append(kind(*arguments).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_is_a_leaf_for_fx():
    layer, maps = DeformConv2d(2, 2, 1), [feature_map(1, 2, 3, 3) for _ in range(2)]
    assert torch.equal(torch.fx.symbolic_trace(layer)(*maps), layer(*maps))


def test_groups_must_divide():
    with pytest.raises(ValueError, match="groups must divide"):
        DeformConv2d(4, 6, 3, groups=4)


def test_accelerate_shares_parameters():
    theirs = torchvision.ops.DeformConv2d(4, 6, 3, padding=1, groups=2)
    model, weight = torch.nn.Sequential(torch.nn.ModuleList([theirs])), theirs.weight
    maps = [feature_map(2, channels, 5, 6) for channels in (4, 18, 9)]
    expected = result_and_gradients(theirs, *maps)
    assert accelerate(model) is model
    assert type(model[0][0]) is DeformConv2d
    assert model[0][0].weight is weight
    assert_all_close(result_and_gradients(model[0][0], *maps), expected)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("options", [{}, {"gate": "product", "dilation": 3, "kernel_sizes": (3, 5)}])
def test_dlka_equals_plain(instruction_set, options, layout):
    x = feature_map(2, 20, 6, 7, layout=layout)
    block = as_if_trained(DLKA(20, **options), x)
    actual = result_and_gradients(block, x)
    assert actual[0].stride() == x.stride()
    assert_all_close(actual, result_and_gradients(plain.from_block(block), x), 5e-5)


def test_dlka_first_step_on_zero_offsets():
    block, x = DLKA(8), feature_map(1, 8, 6, 7)
    assert_all_close(result_and_gradients(block, x), result_and_gradients(plain.from_block(block), x))


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 817_300), ({"kernel_sizes": (3, 3)}, 76_836), ({"gate": "product", "dilation": 3}, 833_812)],
)
def test_dlka_sizes(options, count):
    assert sum(parameter.numel() for parameter in DLKA(128, **options).parameters()) == count


@pytest.mark.parametrize(
    "form",
    [[2, 2], torch.Size([2, 2]), np.int64(2), np.array(2), np.array([2, 2]), torch.tensor([2, 2])],
    ids=repr,
)
def test_a_window_in_any_form_of_integers(form):
    x, offset, layer = torch.randn(1, 2, 6, 6), torch.randn(1, 8, 4, 4), DeformConv2d(2, 2, form, form, form, form)
    assert repr(layer) == repr(DeformConv2d(2, 2, 2, 2, 2, 2))
    assert torch.equal(deform_conv2d(x, offset, layer.weight, layer.bias, form, form, form), layer(x, offset))


@pytest.mark.parametrize("padding", ["same", "11", None, 1.0, np.float32(1), np.ones(2), [1], (1, 1, 1), -1], ids=repr)
def test_any_other_padding_is_refused_by_name(padding):
    with pytest.raises(ValueError, match="padding must be one or two integers"):
        DeformConv2d(2, 2, 3, padding=padding)
