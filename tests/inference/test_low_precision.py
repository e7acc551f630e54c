import copy
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from steelblocks import ECA, LWGA, RepConv, backends, calibrate, create_model, deploy, explain
from steelblocks.cpu import low_precision
from tests.inference.models import Model, leaves, lines_of, unit
from tests.inference.test_rewrites import random_network
from tests.weights import as_if_trained

WORDS = {"bf16": "in bf16", "int8": "in INT8"}


@pytest.fixture(params=["bf16", "int8"])
def precision(request):
    if not low_precision.has_products(torch.bfloat16 if request.param == "bf16" else torch.uint8):
        pytest.skip("this processor has no such products")
    return request.param


def error(actual, expected):
    return max(((a - e).norm() / e.norm()).item() for a, e in zip(leaves(actual), leaves(expected), strict=True))


@torch.no_grad()
def reduced(model, precision, shape=(2, 8, 9, 10), tolerances=(0.02, 0.06), draw=torch.randn):
    """The deployed copy, once its results are seen to be near the model's, in fp32, and the same in each call."""
    model = as_if_trained(model, draw(shape))
    fast, x = deploy(model, precision=precision, calibration=(draw(shape) for _ in range(6))), draw(shape)
    first, *later = (fast(x.clone()) for _ in range(3))
    assert 1e-5 < error(first, model(x.clone())) < tolerances[precision == "int8"]
    assert {y.dtype for y in leaves(first)} == {torch.float32}
    torch.testing.assert_close(later, [first] * 2, rtol=0, atol=0)
    return fast


def conversions(fast):
    (plan,) = fast._planner.plans.values()
    return sum(function is low_precision.convert for _, function, *_ in plan._steps._calls)


def test_maps_stay_narrow_through_pools_joins_and_depthwise_layers(precision):
    def function(m, x):
        first, second = F.silu(m.a(x)).chunk(2, 1)
        low = F.interpolate(F.max_pool2d(m.b(second), 2), scale_factor=2)
        y = F.relu(m.c(torch.cat([first, low, second[:, 4:]], 1)))
        return m.e(torch.cat([F.relu(m.d(y) + y), first], 1))

    model = Model(function, a=unit(3, 16), b=unit(groups=8), c=unit(20, 32, 1), d=unit(32, 32, groups=4), e=unit(40, 5))
    fast = reduced(model, precision, (8, 3, 16, 20))
    assert conversions(fast) == 1
    assert sum(line.endswith(WORDS[precision]) for line in lines_of(fast)) == 5
    assert "upsampling + concatenation" in explain(fast)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(precision, seed):
    model = Model(lambda m, x: m.b(m.a(x))[0], a=unit(), b=random_network(seed))
    assert WORDS[precision] in explain(reduced(model, precision, tolerances=(0.03, 0.1)))


def test_odd_widths_and_linear_layers(precision):
    def function(m, x):
        y = m.b(m.a(x).relu()).flatten(2)
        return y + m.d(F.gelu(m.c(y)))

    model = Model(function, a=unit(8, 7), b=unit(7, 6), c=nn.Linear(90, 64), d=nn.Linear(64, 90))
    assert sum(line.endswith(WORDS[precision]) for line in lines_of(reduced(model, precision))) == 4


def test_a_split_of_a_bf16_map_whose_other_pieces_need_fp32(precision):
    def function(m, x):
        first, second, third = m.b(m.a(x).relu()).split([8, 3, 5], 1)
        return m.c(first), second.exp(), third.exp()

    model = Model(function, a=unit(8, 16), b=nn.BatchNorm2d(16), c=unit())
    assert sum(line.endswith(WORDS[precision]) for line in lines_of(reduced(model, precision))) == 2


@pytest.mark.parametrize("name", ["yolo11n", "yolo11n-llr", "efas-yolo-n"])
def test_detectors(precision, name):
    fast = reduced(create_model(name, 3), precision, (2, 3, 64, 96), (0.1, 0.2), torch.rand)
    assert explain(fast).count("in bf16") + explain(fast).count("in INT8") > 60
    assert name == "yolo11n" or precision != "bf16" or re.search("(stem|deform_conv), on bf16 maps", explain(fast))
    assert "did not see" not in explain(fast)
    assert name != "yolo11n" or precision != "bf16" or conversions(fast) <= 3


def test_a_resnet(precision):
    reduced(torchvision.models.resnet18(num_classes=8), precision, (4, 3, 64, 64), (0.1, 0.3))


@pytest.mark.parametrize("precision", ["int8"], indirect=True)
class TestCalibration:
    def test_a_sensitive_layer_stays_in_higher_precision(self, precision):
        """Its filters take the small difference of two large channels."""
        model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1, bias=False))
        with torch.no_grad():
            model[0].weight[1::2] = 1.1 * model[0].weight[::2]
            model[0].bias.zero_()
            model[1].weight[:, 1::2] = -model[1].weight[:, ::2]
        first, second = lines_of(reduced(model, precision, tolerances=(0, 0.08)))
        assert first.endswith("in INT8")
        assert "not in INT8: its error would be" in second

    @pytest.mark.parametrize("has_vnni", [True, False])
    def test_a_repconv_whose_identity_dwarfs_its_filters(self, precision, monkeypatch, has_vnni):
        """Half its input channels are faint, so their norms put weights of 30 at the merged windows' centres."""
        if not has_vnni:
            monkeypatch.setattr(low_precision, "has_vnni", lambda: False)
        model = nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), RepConv(16, 16), nn.Conv2d(16, 8, 1))
        with torch.no_grad():
            model[0].weight[::2] /= 30
        assert len(lines_of(reduced(model, precision))) == 3

    def test_ranges_serve_other_shapes_copies_and_parts(self, precision):
        model = as_if_trained(nn.Sequential(unit(), nn.ReLU(), unit()), torch.randn(2, 8, 9, 9))
        ranges, x = calibrate(model, torch.randn(4, 8, 9, 9)), torch.randn(1, 8, 12, 5)
        fast = deploy(model, precision=precision, calibration=ranges)
        for twin in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
            assert torch.equal(twin(x), fast(x))
            assert explain(twin).count("in INT8") == 2
        model[1].register_forward_hook(lambda *_: None)
        assert explain(reduced(model, precision)).count(", in INT8") == 2

    def test_a_layer_that_was_not_seen_is_not_guessed_at(self, precision):
        fast = deploy(unit(), precision=precision, calibration={})
        fast(torch.randn(1, 8, 5, 5))
        assert "calibration did not see it" in explain(fast)

    @pytest.mark.parametrize(
        ("batches", "message"),
        [(None, "needs calibration"), ([], "needs a batch"), ([torch.full((1, 8, 3, 3), torch.inf)], "not finite")],
    )
    def test_bad_batches(self, precision, batches, message):
        with pytest.raises(ValueError, match=message):
            deploy(unit(), precision=precision, calibration=batches)


def test_bad_arguments():
    for model, options, message in (
        (unit(), {"precision": "fp8"}, "precision must be"),
        (unit(), {"precision": "bf16", "half": True}, "not both"),
        (unit().to("meta"), {"precision": "bf16"}, "on the CPU"),
    ):
        with pytest.raises(ValueError, match=message):
            deploy(model, **options)


def test_without_the_instructions_it_says_so_and_stays_exact(monkeypatch):
    monkeypatch.setattr(low_precision, "has_products", lambda dtype: False)
    model, x = unit(), torch.randn(1, 8, 5, 5)
    with pytest.warns(backends.FallbackWarning, match="stays in fp32"):
        fast = deploy(model, precision="bf16")
    assert torch.equal(fast(x), deploy(model)(x))


@pytest.mark.parametrize("mode", ["conv", "pooled", "full"])
def test_maps_stay_narrow_through_our_blocks(precision, mode):
    """The model reads one block's result with torch's own operators, which get fp32."""

    def function(m, x):
        y = m.c(m.b(m.a(x)))
        return m.d(y), y[:, 4:].exp().mean(1), y

    fast = reduced(
        Model(function, a=unit(8, 32), b=LWGA(32, mode), c=ECA(32), d=unit(32)), precision, tolerances=(0.08, 0.15)
    )
    if low_precision.has_products(torch.bfloat16):
        assert explain(fast).count("pixel_mlp, on bf16 maps") == 2
