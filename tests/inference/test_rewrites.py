"""What is fused, whoever wrote the layers, and what must not be."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from steelblocks import ConvBnAct, RepConv
from tests.inference.models import Model, deployed_and_checked, lines_of, unit

FOLDED = "convolution + batch_norm"
SHARED = "the result of the layer before it is also read elsewhere"
ACTIVATIONS = {
    "relu": [nn.ReLU(), nn.ReLU(inplace=True), lambda x: x.clamp(min=0)],
    "relu6": [nn.ReLU6(inplace=True), F.relu6, lambda x: x.clamp(0, 6)],
    "hardswish": [nn.Hardswish(inplace=True), lambda x: x * F.hardsigmoid(x)],
    "silu": [nn.SiLU(inplace=True), lambda x: x.sigmoid() * x],
    "gelu": [nn.GELU()],
    "sigmoid": [torch.sigmoid],
}


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, forms in ACTIVATIONS.items() for form in forms])
def test_activations(name, form):
    model = Model(lambda m, x: m.form(4 * m.a(x)), a=unit(), form=form)
    assert lines_of(deployed_and_checked(model)) == [f"{FOLDED} + mul + {name}"]


def residual(m, x):
    y = m.a(x)
    y += x
    return y.relu_()


def tapped(m, x):
    y = m.a[0](x)
    return m.a[1](y), y


CASES = {
    "residual": (lambda: Model(residual, a=unit()), [f"{FOLDED} + skip + relu"]),
    "skip": (lambda: Model(lambda m, x: x + F.silu(m.a(x)), a=unit()), [f"{FOLDED} + silu + skip"]),
    "ours": (lambda: ConvBnAct(8, 5, 3, activation="relu"), [f"{FOLDED} + relu"]),
    "repconv": (lambda: RepConv(8, 8, dilation=2, groups=2), [f"{FOLDED}{' + parallel branch' * 2} + silu"]),
    "branches": (
        lambda: Model(lambda m, x: m.c(x) + m.b(x) + m.a(x), a=unit(size=3), b=unit(size=5), c=nn.BatchNorm2d(8)),
        [f"{FOLDED}{' + parallel branch' * 2}"],
    ),
    "other-dilation": (
        lambda: Model(lambda m, x: m.a(x) + m.b(x), a=unit(dilation=2), b=unit()),
        [FOLDED, f"{FOLDED} + skip"],
    ),
    "same-padding": (lambda: unit(size=5, padding="same", groups=8), [FOLDED]),
    "narrow-groups": (lambda: unit(groups=2, stride=2), [FOLDED]),
    "tapped": (lambda: Model(tapped, a=unit()), ["convolution", f"batch_norm, not folded: {SHARED}"]),
    "frozen-norm": (
        lambda: Model(
            lambda m, x: (m.a(x) - m.b[:, None, None]) / m.b.exp().view(1, 8, 1, 1), a=unit(), b=torch.rand(8)
        ),
        [f"{FOLDED} + sub + div"],
    ),
    "per-column": (lambda: Model(lambda m, x: m.a(x) * m.b, a=unit(8, 10), b=torch.rand(10)), [FOLDED, "mul ×1"]),
    "per-image": (lambda: Model(lambda m, x: m.a(x) * m.b, a=unit(8, 2), b=torch.rand(2, 1, 1, 1)), [FOLDED, "mul ×1"]),
    "reversed": (lambda: Model(lambda m, x: m.b - m.a(x), a=unit(), b=torch.rand(8, 1, 1)), [FOLDED, "sub ×1"]),
    "weighted-sum": (lambda: Model(lambda m, x: torch.add(x, m.a(x), alpha=2), a=unit()), [FOLDED, "add ×1"]),
    "weight-norm": (lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 3, 3))), ["convolution"]),
    "mlp": (
        lambda: Model(lambda m, x: x + m.b(F.gelu(m.a(x))), a=nn.Linear(10, 33), b=nn.Linear(33, 10, bias=False)),
        ["linear + gelu", "linear + skip"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fusions(name):
    build, expected = CASES[name]
    assert lines_of(deployed_and_checked(build())) == expected


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_concatenation_is_not_made(mode):
    def function(m, x):
        return m.b(torch.cat([*m.a(x).chunk(2, 1), F.interpolate(F.max_pool2d(x, 2), scale_factor=2, mode=mode)], 1))

    lines = lines_of(deployed_and_checked(Model(function, a=unit(), b=unit(16, 7, 1)), (2, 8, 6, 10)))
    if mode == "nearest":
        assert lines == [FOLDED, "convolution + upsampling + concatenation + batch_norm"]
    else:
        assert lines == [FOLDED, "convolution + concatenation + batch_norm", "upsample_bilinear2d ×1"]


def test_a_concatenation_for_a_wider_window_is_made():
    lines = lines_of(deployed_and_checked(Model(lambda m, x: m.a(torch.cat([x, x], 1)), a=unit(16))))
    assert lines[0] == "concatenation, not fused: it is read by something other than a dense 1×1 convolution"


def in_slices(m, x):
    y = m.a(x)
    before = m.b(y)
    y[:, :3].sigmoid_()
    y[:, 5] = x[:, 0]
    return before + y, y.view(2, -1)


def through_an_alias(m, x):
    y = m.a(x)
    flat = y.view(2, -1)
    y.relu_()
    return flat


def filled(m, x):
    out = x.new_zeros(2, 9, 9, 10)
    out[:, 1:] = m.a(x)
    table = torch.tensor([1.0, 2.0])
    table[0] += 1
    return out * table[0]


def twice(m, x):
    y = m.a(x)
    return y, y.clone(), x.clone(), m.b[0].bias, y[:, 1:], y.mean().expand(3)


IN_PLACE = [
    in_slices,
    through_an_alias,
    filled,
    lambda m, x: m.a(x).as_strided((4, 5), (7, 2)) + 1,
    lambda m, x: m.a(x).transpose_(1, 2).unsqueeze_(0) + 1,
    lambda m, x: m.a(x).half().add_(x).float(),
    lambda m, x: torch.add(m.a(x), x, out=torch.empty_like(x)),
    lambda m, x: m.a(x).view(2, 2, 4, 9, 10).transpose(1, 2).contiguous().view(2, 8, 9, 10),
    lambda m, x: m.a(x).flatten(1).topk(5)[0],
    lambda m, x: F.group_norm(m.a(x), 2) + F.adaptive_avg_pool2d(x, 1),
]


@pytest.mark.parametrize("function", IN_PLACE)
def test_code_that_counts_on_memory(function):
    assert lines_of(deployed_and_checked(Model(function, a=unit(), b=unit())))


@torch.no_grad()
def test_results_share_memory_only_where_the_models_do():
    fast, x = deployed_and_checked(Model(twice, a=unit(), b=unit())), torch.randn(2, 8, 9, 10)
    assert lines_of(fast)
    results = [fast(x) for _ in range(2)]
    distinct = [x, fast.b[0].bias, *results[0][:4], *results[1][:4]]
    assert len({y.untyped_storage().data_ptr() for y in distinct}) == len(distinct)


def random_network(seed):
    """Every kind of step on any earlier map, so that layers are shared, chained and changed in place."""
    rng, layers = random.Random(seed), nn.ModuleList()
    steps = []
    for index in range(14):
        a, b, size = max(0, index - rng.choice([0, 0, 0, 1, 3])), rng.randint(0, index), rng.choice([1, 3])
        layers += [nn.Conv2d(8, 8, size, padding=size // 2, groups=rng.choice([1, 1, 8])), nn.BatchNorm2d(8)]
        layers.append(nn.Conv2d(16, 8, 1))
        steps.append((rng.randrange(11), a, b))

    def function(m, x):
        maps = [x + 1]
        for index, (kind, a, b) in enumerate(steps):
            conv, norm, narrow = (m.layers[3 * index + k] for k in range(3))
            a, b = maps[a], maps[b]
            kinds = [
                *[lambda a, b, conv=conv: conv(a)] * 3,
                lambda a, b, norm=norm: norm(a),
                lambda a, b: a + b,
                lambda a, b: a.add_(b),
                lambda a, b: a.relu_(),
                lambda a, b: F.hardswish(a) * 0.5,
                lambda a, b, narrow=narrow: narrow(torch.cat([a, b], 1)),
                lambda a, b: a.clone(),
                lambda a, b: (a[:, :4].mul_(-1), a)[1],
            ]
            maps.append(kinds[kind](a, b))
        return maps[-1], maps[-4], maps[7]

    return Model(function, layers=layers)


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed):
    assert lines_of(deployed_and_checked(random_network(seed), calls=3))


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_torchs_fused_transformer_is_taken_apart(options):
    layer = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)
    model = Model(lambda m, x: m.attention(*[m.layer(x)] * 3, need_weights=False)[0], layer=layer)
    model.attention = nn.MultiheadAttention(16, 4, batch_first=True)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    assert (
        sum(line.startswith("linear") for line in lines_of(deployed_and_checked(model, (2, 5, 16), train=False))) == 6
    )


def attended(m, x, **options):
    return F.scaled_dot_product_attention(x[..., :5].mT, m.a(x)[:, :, :7, :9], x[:, :, :7, 3:], **options) + 0


@pytest.mark.parametrize(
    ("function", "by_torch"),
    [
        (lambda m, x: m.a(x).mT @ x[0], None),
        (lambda m, x: torch.bmm(m.a(x).flatten(2), x.flatten(2).mT), None),
        (lambda m, x: x[0, 0, :, :1].expand(9, 9) @ m.a(x), None),
        (lambda m, x: m.a(x) @ x[0, 0, 0], "matmul"),
        (lambda m, x: torch.cat([m.a(x).flatten(2), x.flatten(2)[..., ::2]], -1), None),
        (lambda m, x: torch.cat([m.a(x).flatten(2), x.flatten(2).double()], -1), "cat"),
        (attended, "add"),
        (lambda m, x: attended(m, x, scale=3), "add"),
        (lambda m, x: attended(m, x, is_causal=True), "scaled_dot_product_attention"),
    ],
)
def test_products_attention_and_concatenations(instruction_set, function, by_torch):
    _, *rest = lines_of(deployed_and_checked(Model(function, a=unit())))
    assert [line.split()[0] for line in rest] == ([by_torch] if by_torch else [])
