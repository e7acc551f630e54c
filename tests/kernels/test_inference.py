"""The kernels that only inference uses: convolutions with their epilogue, SPPF's pools, attention and box decoding."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from steelblocks import deploy, explain, use_backend
from steelblocks.models.head import decode
from steelblocks.ops import head_attention, joined_conv, tuning
from steelblocks.ops.conv import conv2d
from steelblocks.ops.pool_pyramid import pool_pyramid
from tests.gpusim import dry_run
from tests.inference.models import Model, unit
from tests.kernels.cases import Case, Limits, checks_of, compare, launch_only, on_triton
from tests.maps import assert_all_close, feature_map

tensor = partial(feature_map, dtype=torch.float16, grad=False)


def convolution(shape, filters, kernel=(3, 3), stride=(1, 1), padding=None, dilation=(1, 1), groups=1, **options):
    """The other options are `activation`, `bias`, `skip`, `dtype`, and the input's `layout`."""
    window = stride, padding or (kernel[0] // 2, kernel[1] // 2), dilation, groups

    def convolve(input, weight, bias, skip):
        return conv2d(input, weight, bias, *window, options.get("activation", "silu"), skip)

    def build():
        dtype, fan = options.get("dtype", torch.float16), (shape[1] // groups, *kernel)
        input = tensor(*shape, dtype=dtype, layout=options.get("layout", "sliced"))
        weight = tensor(filters, *fan, dtype=dtype, spread=math.prod(fan) ** -0.5)
        if groups == filters:  # as `deploy` packs it
            weight = weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)
        bias = torch.randn(filters, dtype=dtype) if options.get("bias", True) else None
        size = torch.conv2d(input.to("meta"), weight.to("meta"), None, *window).shape
        return (
            convolve,
            input,
            weight,
            bias,
            tensor(*size, dtype=dtype, layout="sliced") if options.get("skip") else None,
        )

    return build


def joined(n, size, parts, filters, dtype=torch.float16, offset=0):
    """Each part is its channels and its scale. `offset` channels before each put it out of line with a vector."""

    def build():
        maps = [tensor(n, c + 2 * offset, size[0] // s, size[1] // s, dtype=dtype, layout="sliced") for c, s in parts]
        channels, scales = zip(*parts, strict=True)
        weight = tensor(filters, sum(channels), 1, 1, dtype=dtype, spread=sum(channels) ** -0.5)
        convolve = partial(joined_conv.operation, scales=scales, activation="silu")
        maps = [x[:, offset : offset + c] for x, c in zip(maps, channels, strict=True)]
        return convolve, *maps, weight, torch.randn(filters, dtype=dtype)

    return build


def attention(*shape, **options):
    return lambda: (head_attention.operation, tensor(*shape, **options))


def pools(*shape, **options):
    return lambda: (pool_pyramid, tensor(*shape, **options))


def levels(n, classes, size, dtype=torch.float32, layout="channels_last"):
    def maps(channels):
        shapes = [(n, channels, size * scale, 3 * scale) for scale in (4, 2, 1)]
        return [feature_map(*shape, dtype=dtype, layout=layout, spread=4.0, grad=False) for shape in shapes]

    return lambda: (decode, maps(64), maps(classes))


inference = partial(Case, backward=False)
large = partial(inference, large=True)
FP32 = {"dtype": torch.float32}
BF16 = {"dtype": torch.bfloat16}
DENSE = Limits(registers=208, vectors=["_dense_conv"], tensor_cores=["_dense_conv"])
HOPPER = Limits(registers=168, vectors=["_dense_conv"], tensor_cores=["_dense_conv"], architectures=[90])
DEPTHWISE = Limits(registers=152, vectors=["_depthwise_conv"])
ATTENTION = Limits(registers=184, tensor_cores=["_head_attention"])
CASES = [
    inference("epilogue", convolution((2, 4, 5, 6), 70, skip=True, **FP32)),
    inference("epilogue-contiguous", convolution((2, 4, 6, 7), 5, activation="gelu", layout="contiguous", **FP32)),
    inference("epilogue-skip-only", convolution((1, 4, 2, 3), 3, activation="none", bias=False, skip=True, **FP32)),
    inference("epilogue-fp16", convolution((1, 4, 2, 3), 6, groups=2, skip=True)),
    inference("epilogue-bf16", convolution((1, 4, 2, 3), 6, groups=2, **BF16)),
    large("epilogue-grouped", convolution((8, 64, 80, 80), 64, groups=2, skip=True), limits=Limits(registers=64)),
    inference("dense-image", convolution((2, 3, 10, 14), 16, stride=(2, 2), layout="channels_last")),
    inference("dense-skip", convolution((2, 24, 5, 7), 40, skip=True)),
    inference("dense-pointwise", convolution((1, 80, 3, 5), 6, (1, 1), activation="none", dtype=torch.bfloat16)),
    inference("dense-widest-tile", convolution((1, 32, 12, 13), 136, skip=True)),
    inference("dense-one-pixel", convolution((1, 8, 1, 1), 1, (5, 5), bias=False)),
    large("dense-stem", convolution((2, 3, 640, 640), 16, stride=(2, 2), layout="channels_last"), limits=Limits()),
    large("dense-small-map", convolution((1, 64, 20, 20), 64, skip=True), limits=DENSE),
    large("dense-narrow", convolution((4, 8, 160, 160), 16, skip=True), limits=HOPPER),
    large("dense-batch", convolution((32, 48, 80, 80), 64, stride=(2, 2)), limits=DENSE),
    inference("joined", joined(2, (6, 12), [(16, 2), (8, 1), (24, 3), (40, 1)], 24)),
    inference("joined-ragged", joined(1, (2, 4), [(5, 1), (3, 2)], 7, torch.bfloat16)),
    inference("joined-out-of-line", joined(1, (4, 4), [(16, 1), (8, 1)], 16, offset=4)),
    inference("joined-fp32", joined(1, (2, 4), [(8, 2), (8, 1)], 8, torch.float32)),
    large("joined-neck", joined(1, (80, 80), [(128, 2), (128, 1)], 64), limits=DENSE),
    large("joined-batch", joined(32, (40, 40), [(64, 1)] * 3, 128), limits=HOPPER),
    inference("depthwise", convolution((2, 72, 5, 4), 72, groups=72, skip=True)),
    inference("depthwise-fp32", convolution((1, 5, 9, 8), 5, (2, 3), (2, 1), (3, 0), (1, 2), groups=5, **FP32)),
    inference("depthwise-bf16", convolution((1, 8, 3, 4), 8, (1, 2), groups=8, **BF16)),
    large("depthwise-batch", convolution((8, 64, 80, 80), 64, groups=64), limits=DEPTHWISE),
    large("depthwise-skip", convolution((1, 64, 80, 80), 64, groups=64, skip=True), limits=DEPTHWISE),
    inference("pools-fp16", pools(1, 3, 4, 5), tolerance=1e-9),
    inference("pools-bf16", pools(1, 3, 4, 5, **BF16), tolerance=1e-9),
    inference("pools-fp32", pools(1, 3, 4, 5, **FP32), tolerance=1e-9),
    large("pools", pools(2, 128, 20, 20), tolerance=1e-9, limits=Limits(vectors=["_pool_pyramid"])),
    inference("attention", attention(2, 256, 7, 11, layout="sliced", spread=2, **FP32)),
    inference("attention-one-pixel", attention(1, 128, 1, 1, layout="contiguous")),
    large("attention-half", attention(2, 256, 20, 20), limits=ATTENTION),
    inference("attention-bf16", attention(1, 128, 3, 5, **BF16)),
    inference("attention-tf32", attention(1, 128, 3, 5, **FP32), tf32=True),
    inference("decode", levels(2, 37, 1)),
    inference("decode-fp16", levels(1, 6, 1, torch.float16), tolerance=1e-5),
    inference("decode-one-class", levels(1, 1, 2, torch.bfloat16, "contiguous"), tolerance=1e-5),
    inference(
        "decode-half", levels(4, 80, 20, torch.float16), large=True, limits=Limits(vectors=["_decode"], registers=128)
    ),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)


@pytest.fixture(autouse=True)
def _nothing_timed_yet(monkeypatch):
    """On a GPU, an earlier test's `deploy` may have handed one of these layers to cuDNN."""
    monkeypatch.setattr(tuning, "_ours_won", {})


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda n: convolution((n, 16, 19, 19), 16, skip=True), id="dense"),
        pytest.param(lambda n: convolution((n, 32, 19, 19), 32, groups=32, skip=True), id="depthwise"),
        pytest.param(lambda n: convolution((n, 16, 19, 19), 16, groups=2, skip=True), id="epilogue"),
        pytest.param(lambda n: joined(n, (18, 18), [(16, 2), (8, 1)], 16), id="joined"),
        pytest.param(lambda n: pools(n, 16, 19, 19), id="pools"),
        pytest.param(lambda n: attention(n, 128, 19, 19), id="attention"),
        pytest.param(lambda n: levels(n, 6, 3), id="decode"),
    ],
)
def test_only_another_tile_compiles_anew_for_a_short_batch(make):
    """One image fills a single multiprocessor, so here every batch gets the same tile."""

    def specialisations(images):
        with dry_run(processors=1) as launches:
            launch_only(inference("", make(images)))
        return set(launches)

    assert specialisations(32) == specialisations(13) == specialisations(1) != set()


@on_triton
def test_random_windows(device):
    r = random.Random(0)
    for _ in range(12):
        channels = r.choice([1, 2, 3, 4, 8, 12, 32])
        groups, filters = (channels, channels) if r.random() < 0.25 else (1, r.choice([1, 6, 16, 36]))
        window = [(r.randint(a, b), r.randint(a, b)) for a, b in ((1, 3), (1, 3), (0, 3), (1, 2))]
        shape = r.randint(1, 2), channels, r.randint(5, 7), r.randint(5, 9)
        compare(inference("", convolution(shape, filters, *window, groups, skip=r.random() < 0.5)), device)


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 17, 2, 3), (1, 2, 8, 23)])
@on_triton
def test_pools_are_exact(device, shape):
    with torch.device(device):
        x = tensor(*shape, layout="sliced")
    x[0, 0, -1, -1], x[0, 1] = math.nan, -math.inf
    with use_backend("reference"):
        expected = pool_pyramid(x)
    torch.testing.assert_close(pool_pyramid(x), expected, rtol=0, atol=0, equal_nan=True)


def test_reciprocals_are_exact():
    from steelblocks.kernels.division import reciprocal

    r = random.Random(0)
    for divisor in [*range(1, 700), *(r.randrange(1, 1 << 30) for _ in range(300)), (1 << 29) + 1]:
        shift, multiplier = divmod(reciprocal(divisor), 1 << 32)
        last = ((1 << 30) - 1) // divisor * divisor
        assert all(n * multiplier >> shift == n // divisor for n in (0, divisor - 1, divisor, last - 1, last))


@pytest.mark.parametrize("half", [True, False])
@on_triton
def test_a_deployed_model_of_torchs_own_layers(device, half):
    """Its skips come before the activations, and its layers are dense, depthwise and grouped."""

    def function(m, x):
        y = (m.a(x) + x).relu()
        y = F.hardswish(m.b(y) + y)
        return m.d(torch.cat([F.relu6(m.c(y) + y), x], 1))

    with torch.device(device), torch.no_grad():
        model = Model(function, a=unit(16, 16), b=unit(16, 16, groups=16), c=unit(16, 16, groups=2), d=unit(32, 8, 1))
        x = torch.randn(2, 16, 5, 6)
        fast = deploy(model.eval(), half)
        results = [fast(x) for _ in range(3)]
        assert_all_close(results, [model(x)] * 3, 5e-3 if half else 1e-5)
    assert explain(fast).count("batch_norm + skip + ") == 3
    assert "convolution + concatenation" in explain(fast)
