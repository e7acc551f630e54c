"""SobelStem on the CPU kernels, and its variants, against the plain block in fp64."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from steelblocks import ECA, SobelStem, use_backend
from steelblocks.cpu import sobel_stem as cpu_stem
from steelblocks.ops.edges import canny
from steelblocks.ops.sobel_stem import reference
from tests.calls import Calls
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened
from tests.plain import stem as plain
from tests.weights import as_if_trained

UNITS = ("edges", "texture", "fusion", "reduce")
VARIANTS = {  # and the parameters that each has
    "laplacian": ({"edges": "laplacian"}, 2889),
    "learnable": ({"edges": "learnable"}, 2973),
    "canny": ({"edges": "canny"}, 2889),
    "add": ({"fusion": "add", "eca": False}, 2788),
    "texture": ({"fusion": "texture", "eca": False}, 2728),
    "edges": ({"fusion": "edges", "eca": False}, 2556),
    "without-eca": ({"eca": False}, 2916),
    "strided": ({"strided": True}, 583),
    "strided-canny": ({"strided": True, "edges": "canny"}, 553),
}


def trained(in_channels=3, out_channels=16, **variant):
    return as_if_trained(SobelStem(in_channels, out_channels, **variant), torch.randn(2, in_channels, 8, 8) + 0.5)


def image(*shape, **options):
    return feature_map(*shape or (2, 3, 11, 14), **{"mean": 0.5, **options})


def equals_plain(block, x, tolerance=3e-5, grad_layout="channels_last"):
    """The result, every gradient and the running statistics; then the result without autograd."""
    oracle = plain.from_block(block).double()
    actual = result_and_gradients(block, x, layout=grad_layout)
    assert_all_close(actual, result_and_gradients(oracle, *widened(x)), tolerance)
    assert_all_close(list(block.buffers()), list(oracle.buffers()), tolerance)
    with torch.no_grad():
        assert_all_close([block(x)], [oracle(x.double())], tolerance)
    return actual


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "channels", "layout"),
    [
        ((2, 3, 47, 66), 16, "channels_last"),  # rows that straddle chunks, and bands for the image's gradient
        ((1, 3, 7, 801), 16, "contiguous"),  # rows longer than a chunk
        ((5, 1, 12, 9), 32, "channels_last"),
        ((1, 3, 8, 10), 96, "sliced"),
        ((2, 4, 9, 1), 10, "transposed"),
        ((3, 3, 1, 13), 64, "channels_last"),
    ],
)
def test_equals_plain(instruction_set, shape, channels, layout, training):
    x = image(*shape, layout=layout)
    result, *_ = equals_plain(trained(shape[1], channels).train(training), x, grad_layout=layout)
    assert (result.stride(1) == 1) == (x.stride(1) == 1)


@pytest.mark.parametrize("seed", range(12))
def test_random_configurations(seed):
    draw = random.Random(seed)
    in_channels = draw.choice([1, 2, 3, 3])
    block = trained(in_channels, 2 * draw.randint(2, 12), eca=draw.random() < 0.8)
    for name in UNITS:
        block.get_submodule(name).train(draw.random() < 0.6)
    x = image(draw.randint(1, 4), in_channels, draw.randint(3, 40), draw.randint(3, 70), layout=draw.choice(LAYOUTS))
    equals_plain(block, x, 1e-4, draw.choice(LAYOUTS))


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_reads_nothing_around_a_cropped_image(layout):
    frame = image(2, 3, 15, 44, layout=layout, grad=False)
    crop = frame[:, :, 2:-2, 3:-4]
    values = crop.clone()
    frame.fill_(torch.nan)
    equals_plain(trained().train(), crop.copy_(values).requires_grad_())


def test_an_expanded_image():
    block, grey = trained(), image(2, 1, 9, 12, layout="contiguous")
    grads = []
    for module, x in ((block, grey), (plain.from_block(block).double(), *widened(grey))):
        grads.append(torch.autograd.grad(module(x.expand(2, 3, 9, 12)).sum(), x))
    assert_all_close(*grads)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name):
    variant, parameters = VARIANTS[name]
    block = trained(**variant).train()
    assert sum(parameter.numel() for parameter in block.parameters()) == parameters
    equals_plain(block, image())


def test_canny_finds_a_strong_edge_and_only_the_weak_ones_that_touch_it():
    x = torch.zeros(1, 2, 40, 9)
    x[..., 5:], x[..., 4] = 1.0, 0.5
    x[:, 0] *= torch.linspace(0.2, 0.1, 40)[:, None]  # the magnitude is 2.5 times the step: strong down to row 15
    x[:, 1] *= 0.12
    expected = torch.zeros_like(x)
    expected[0, 0, : 16 + 8, 4] = 1
    assert torch.equal(canny(x), expected)


def test_builds_on_the_meta_device():
    original, x = trained(), image()
    with torch.device("meta"):
        block = SobelStem().eval()
        assert block(torch.empty(2, 3, 7, 10)).shape == (2, 16, 4, 5)
    block.to_empty(device="cpu").load_state_dict(original.state_dict())
    assert sum(parameter.numel() for parameter in block.parameters()) == 2919
    with use_backend("reference"):
        assert torch.equal(block(x), original(x))


def _set(name, value):
    return lambda norm: setattr(norm, name, value)


def _forget_statistics(norm):
    norm.eval().running_mean = norm.running_var = norm.num_batches_tracked = None
    norm.track_running_stats = False


def _drop_two_buffers(block):
    block.texture.bn.running_mean = block.texture.bn.running_var = None


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize(
    "change",
    [
        _set("eps", 0.3),
        _set("momentum", 0.5),
        _set("momentum", None),
        _set("track_running_stats", False),
        _forget_statistics,
        lambda norm: norm.eval().requires_grad_(False),
    ],
    ids=["eps", "momentum", "cumulative", "untracked", "no-statistics", "frozen"],
)
def test_the_fused_path_honours_a_changed_batchnorm(unit, change):
    block = trained().train()
    change(block.get_submodule(unit).bn)
    with Calls(("sobel_stem", "eca")) as calls:
        equals_plain(block, image())
    assert calls.names() == ["sobel_stem", "sobel_stem_backward", "sobel_stem"]


@pytest.mark.parametrize(
    "change",
    [
        nn.SyncBatchNorm.convert_sync_batchnorm,
        lambda block: block.texture.bn.register_forward_hook(lambda module, args, result: 2 * result),
        lambda block: block.eca.conv.register_forward_hook(lambda module, args, result: result + 1),
        lambda block: setattr(block.reduce.conv, "stride", (1, 1)),
        lambda block: setattr(block.texture.conv, "padding_mode", "replicate"),
        lambda block: setattr(block.fusion.conv, "bias", nn.Parameter(torch.ones(16))),
        lambda block: setattr(block.eca, "conv", nn.Conv1d(1, 1, 3, padding=2, dilation=2)),
        _drop_two_buffers,
    ],
    ids=["sync", "hooked-norm", "hooked-eca", "stride", "padding", "bias", "other-eca", "some-buffers"],
)
def test_a_child_that_a_host_has_changed_is_called(change):
    block = trained()
    change(block)
    with Calls(("sobel_stem", "eca")) as calls:
        equals_plain(block, image())
    assert "sobel_stem" not in calls.names()


@pytest.mark.parametrize("trainable", ["reduce", "eca", "fusion.bn", "fusion.conv", "edges.bn", "texture.bn"])
def test_only_some_parameters_train(trainable):
    block = trained().train().requires_grad_(False)
    block.get_submodule(trainable).requires_grad_()
    equals_plain(block, image(grad=False))


def test_no_stale_weights():
    block, x = trained(), image()
    equals_plain(block, x)
    for tensor in block.state_dict().values():
        tensor.data.copy_(tensor * 0.7)  # through .data, which no version counter sees
    equals_plain(block, x)


def test_statistics_far_from_zero_are_as_accurate_as_pytorchs(instruction_set):
    """With only a centre tap the padding adds no spread, and the large bias carries the offset to the fusion."""
    block = SobelStem(1, 4)
    with torch.no_grad():
        block.texture.conv.weight.zero_()[:, :, 1, 1] = 1
        block.texture.bn.weight.fill_(0.1)
        block.texture.bn.bias.fill_(100)
        block.fusion.conv.weight.copy_(torch.tensor([0, 0, 0.5, 0.5])[:, None, None])
    for name in UNITS:
        block.get_submodule(name).bn.momentum = 1.0
    oracle, x = plain.from_block(block).double(), image(2, 1, 64, 64, mean=100.0, spread=0.1)
    block(x), oracle(x.double())
    for name in ("texture", "fusion"):
        actual, expected = block.get_submodule(name).bn, oracle.get_submodule(name).bn
        assert (expected.running_mean / expected.running_var.sqrt()).min() > 900
        assert_all_close([actual.running_mean], [expected.running_mean], 2e-7)
        assert_all_close([actual.running_var], [expected.running_var], 2e-5)


def test_gradients_on_an_image_far_from_zero():
    equals_plain(trained().train(), image(2, 3, 24, 24, mean=100.0, spread=0.1), 1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision(dtype, tolerance, autocast):
    block, x = trained().train().to(dtype), image(dtype=dtype)
    expected = result_and_gradients(plain.from_block(block).double(), *widened(x))
    if autocast:
        block, x = block.float(), x.detach().float().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=autocast):
        result, *grads = result_and_gradients(block, x)
    assert result.dtype == dtype
    assert {grad.dtype for grad in grads} == {x.dtype}
    assert_all_close([result, *grads], expected, tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("shape", "channels", "layout"),
    [
        ((2, 3, 47, 66), 16, "channels_last"),
        ((1, 3, 7, 801), 16, "contiguous"),
        ((5, 1, 12, 9), 10, "sliced"),  # odd numbers of taps and hidden channels
        ((2, 4, 19, 13), 32, "transposed"),
    ],
)
def test_bfloat16(instruction_set, shape, channels, layout, training):
    block, x = trained(shape[1], channels).train(training), image(*shape, layout=layout, dtype=torch.bfloat16)
    result, image_grad, *_ = equals_plain(block, x, 3e-2, layout)
    assert result.dtype == image_grad.dtype == torch.bfloat16


@torch.no_grad()
def test_a_result_in_bfloat16_from_an_image_in_fp32(instruction_set):
    block, x = trained().eval(), image(2, 3, 20, 31, layout="contiguous")
    with Calls(["sobel_stem"]) as calls:
        expected = block(x)
    ((_, (tensors, _), options),) = calls.ours
    result, *_ = cpu_stem.forward(*tensors, **options, dtype=torch.bfloat16)
    assert result.dtype == torch.bfloat16
    assert_all_close([result], [expected], 3 * 2**-8)


def test_sums_repeat_bit_for_bit(instruction_set):
    block, x = trained().train(), image(2, 3, 70, 90)
    first, *others = [result_and_gradients(block, x) for _ in range(3)]
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_partial_sums_do_not_grow_as_images_times_threads(monkeypatch):
    block, x = trained().train(), image(63, 3, 4, 4)
    expected = result_and_gradients(block, x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    with torch.profiler.profile(profile_memory=True) as profile:
        actual = result_and_gradients(block, x)
    assert_all_close(actual, expected)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 16 << 20


def test_a_nan_stays_in_its_image():
    block, x = trained(), image(3, 3, 8, 8, grad=False)
    expected = block(x)
    x[1, 0, 7, 7] = torch.nan
    result = block(x)
    assert result[1].isnan().all()
    assert torch.equal(result[::2], expected[::2])


def test_an_empty_batch():
    result, *grads = result_and_gradients(trained().train(), image(0, 3, 6, 7))
    assert result.shape == (0, 16, 3, 4)
    assert not any(grad.any() for grad in grads)


def test_saves_nothing_at_full_resolution_but_the_image():
    x, sizes = image(2, 3, 64, 64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        result = SobelStem()(x)
    assert sorted(sizes)[-3:] == [16 * 16 * 9, x.numel(), result.numel()]


def test_second_derivatives_come_from_the_operations_reference():
    def penalty_gradients(module, x):
        (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *(p for p in module.parameters() if p.requires_grad)])

    block, x = trained().train(), image()
    expected = penalty_gradients(plain.from_block(block).double(), *widened(x))
    assert_all_close(penalty_gradients(block, x), expected, 2e-4)


def test_flop_counter_counts_what_it_would_for_the_plain_block():
    block, x, totals = trained(eca=False), image(), []
    for module in (block, plain.from_block(block)):
        with FlopCounterMode(display=False) as counter:
            module(x)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_opcheck(layout):
    block, x = trained(3, 4), image(2, 3, 5, 6, layout=layout)
    with Calls(("sobel_stem", "eca")) as calls:
        with torch.no_grad():
            block(x)
        result_and_gradients(block.train(), x)
        result_and_gradients(ECA(3), x)
    assert calls.names() == ["sobel_stem", "sobel_stem", "sobel_stem_backward", "eca", "eca_backward"]
    for index, (operator, args, kwargs) in enumerate(calls.ours):
        keep = index in (1, 3)
        args = tree_map_only(
            torch.Tensor, lambda t, keep=keep: t.detach().requires_grad_(keep and t.requires_grad), args
        )
        torch.library.opcheck(operator, args, kwargs)
        if index == 0:  # inference: also the reference's own folded BatchNorm
            assert_all_close(operator(*args, **kwargs)[:2], reference(*args[0], **kwargs))


@pytest.mark.parametrize("training", [True, False])
def test_compiles_whole_with_dynamic_shapes(training):
    block = nn.Sequential(trained(), ECA(16)).train(training)
    twin = copy.deepcopy(block)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape, stance in (((4, 3, 10, 13), "default"), ((5, 3, 15, 8), "fail_on_recompile")):
        x = image(*shape)
        with torch.compiler.set_stance(stance), torch.set_grad_enabled(training):
            results = [result_and_gradients(module, x) if training else [module(x)] for module in (compiled, twin)]
        assert_all_close(*results)
    assert_all_close(list(block.buffers()), list(twin.buffers()))


@pytest.mark.parametrize(
    ("edges", "dynamo"), [("sobel", True), ("sobel", False), ("canny", False), ("laplacian", False)]
)
def test_exports_to_onnx(edges, dynamo):
    from tests import onnx_runtime

    block, x = trained(edges=edges), image(3, 3, 17, 10, layout="contiguous", grad=False)
    proto = onnx_runtime.export(block, (torch.rand(2, 3, 8, 12),), dynamo)
    assert "Conv" in onnx_runtime.operators(proto)
    assert_all_close([onnx_runtime.run(proto, x)], [block(x)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SobelStem(3, 15), "even"),
        (lambda: SobelStem(0), "positive"),
        (lambda: SobelStem(edges="prewitt"), "one of sobel"),
        (lambda: SobelStem(fusion="product"), "one of concat"),
        (lambda: SobelStem()(torch.rand(1, 1, 8, 8)), "N×3×H×W"),
        (lambda: SobelStem()(torch.rand(3, 8, 8)), "N×3×H×W"),
        (lambda: SobelStem()(torch.zeros(1, 3, 8, 8, dtype=torch.uint8)), "floating-point"),
        (lambda: SobelStem()(torch.rand(1, 3, 1, 1)), "more than 1 value"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
