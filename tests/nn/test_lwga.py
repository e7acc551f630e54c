import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from steelblocks import LWGA, use_backend
from steelblocks.bench.measure import SavedMemory
from tests.maps import LAYOUTS, assert_all_close, feature_map, result_and_gradients, widened
from tests.plain.lwga import PlainLWGA, from_block
from tests.weights import as_if_trained

each_mode = pytest.mark.parametrize("mode", ["conv", "pooled", "full"])


def trained(channels, mode):
    return as_if_trained(LWGA(channels, mode), torch.randn(4, channels, 9, 9))


def norms_of(block):
    return [module for module in block.modules() if isinstance(module, nn.BatchNorm2d)]


def check_against_plain(block, x, tolerance=1e-4):
    """The result, every gradient and every buffer, against the plain block in fp64."""
    plain = PlainLWGA(block).double()
    actual, expected = result_and_gradients(block, x), result_and_gradients(plain, *widened(x))
    assert actual[0].dtype == x.dtype
    # Some gradients cancel exactly, like a bias's before a norm, so each is measured against the largest too.
    floor = 1e-2 * max(grad.abs().max() for grad in expected[1:]).view(1)
    assert_all_close(actual[:1], expected[:1], tolerance)
    assert_all_close(*([torch.cat([g.flatten(), floor]) for g in grads[1:]] for grads in (actual, expected)), tolerance)
    for name, buffer in block.named_buffers():
        torch.testing.assert_close(buffer, plain.get_buffer(name), check_dtype=False, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("channels", "mode", "count"), [(64, "conv", 25830), (128, "pooled", 92480), (256, "full", 359040)]
)
def test_parameter_count(channels, mode, count):
    assert sum(parameter.numel() for parameter in LWGA(channels, mode).parameters()) == count


@each_mode
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(12, 20), (21, 21), (11, 21), (1, 1), (2, 5), (7, 1), (3, 4)], ids=str)
def test_equals_the_plain_block(mode, training, size):
    check_against_plain(trained(48, mode).train(training), feature_map(6, 48, *size))


@each_mode
@pytest.mark.parametrize("size", [(11, 21), (1, 2)], ids=str)
def test_reference_equals_the_plain_block(mode, size):
    with use_backend("reference"):
        check_against_plain(trained(16, mode).train(), feature_map(6, 16, *size, layout="contiguous"))


@each_mode
@pytest.mark.parametrize(("channels", "size"), [(16, (1, 1)), (48, (1, 6)), (80, (11, 21)), (16, (42, 40))], ids=str)
@torch.no_grad()
def test_inference_equals_the_folded_plain_block(instruction_set, mode, channels, size):
    block, x = trained(channels, mode), feature_map(2, channels, *size)
    assert_all_close([block(x)], [from_block(block)(x)])


@each_mode
@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_inference_takes_any_layout_and_each_norms_own_eps(mode, layout):
    block, x = trained(32, mode), feature_map(2, 32, 7, 9, layout=layout, grad=False)
    for index, norm in enumerate(norms_of(block)):
        norm.eps = 0.05 * (index + 1)
    assert_all_close([block(x)], [from_block(block)(x)])


@pytest.mark.parametrize("change", [{"padding_mode": "replicate"}, {"dilation": (2, 2), "padding": (2, 2)}], ids=str)
@torch.no_grad()
def test_inference_honours_a_changed_convolution(change):
    block, x = trained(16, "conv"), feature_map(2, 16, 7, 9)
    vars(block.local.conv).update(change)
    assert_all_close([block(x)], [PlainLWGA(block)(x)])


REPLACEMENTS = {
    "point.expand": lambda: nn.Conv2d(4, 16, 3, padding=1, bias=False),
    "mix.reduce": lambda: nn.Conv2d(32, 16, 1, groups=2, bias=False),
    "local.conv": lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2),
    "context.unit.select": lambda: nn.Conv2d(2, 2, 3, padding=1),
    "context.unit.near": lambda: nn.Conv2d(4, 4, 5, padding=2, groups=2),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "build"),
    [*REPLACEMENTS.items(), ("context.unit.select", lambda: nn.Conv2d(2, 2, 7, padding=3, bias=False))],
    ids=[*REPLACEMENTS, "no-bias"],
)
@torch.no_grad()
def test_a_convolution_of_another_shape_is_called(name, build, training):
    block, x = trained(16, "conv").train(training), feature_map(2, 16, 7, 9)
    block.set_submodule(name, build())
    assert_all_close([block(x)], [block.double()(x.double())])


@torch.no_grad()
def test_inference_follows_the_mode_of_a_replaced_context():
    block, x = trained(16, "pooled"), feature_map(2, 16, 7, 9)
    block.context = trained(16, "full").context
    assert_all_close([block(x)], [block.double()(x.double())])


@pytest.mark.parametrize(
    ("strip", "index", "offset"), [(0, 0, (-5, -1)), (1, 2, (1, -5)), (2, 2, (-5, 6)), (3, 30, (-6, 5))]
)
@torch.no_grad()
def test_each_strip_weight_reads_its_own_place(strip, index, offset):
    gate = LWGA(16).strips.eval()
    gate.weight.zero_()[:, strip, index] = 1
    x = torch.ones(1, 4, 45, 45)
    x[..., 22, 22] = 9  # only coarse pixel (7, 7) sees all of it
    x_of_gate = (gate(x) / x)[0, 0, ::3, ::3]
    assert divmod(x_of_gate.argmax().item(), 15) == (7 - offset[0], 7 - offset[1])


def change_settings(norm):
    norm.eps, norm.momentum = 0.2, 0.5


def drop_running_statistics(norm):
    norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None


@each_mode
@pytest.mark.parametrize(
    "change",
    [
        change_settings,
        lambda norm: setattr(norm, "momentum", None),
        lambda norm: norm.eval().requires_grad_(False),
        drop_running_statistics,
    ],
    ids=["eps-and-momentum", "cumulative", "frozen", "untracked"],
)
def test_honours_changed_norms(mode, change):
    block, x = trained(16, mode).train(), feature_map(3, 16, 9, 10)
    for norm in norms_of(block):
        change(norm)
    check_against_plain(block, x)
    with torch.no_grad():
        assert_all_close([block.eval()(x)], [PlainLWGA(block)(x)])


@each_mode
@pytest.mark.parametrize("training", [True, False])
def test_calls_sync_batch_norms_and_hooked_layers(mode, training):
    block, x = trained(16, mode).train(training), feature_map(3, 16, 9, 10)
    synced, hooked, called = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block)), copy.deepcopy(block), set()
    layers = {module for module in hooked.modules() if module is not hooked}
    with torch.set_grad_enabled(training):
        expected = block(x)
        assert_all_close([synced(x)], [expected])
        for layer in layers:
            with layer.register_forward_hook(lambda module, *_: called.add(module)):
                assert_all_close([hooked(x)], [expected])
    assert called == layers


@each_mode
def test_statistics_far_from_zero_are_as_accurate_as_pytorchs(mode):
    block, x = LWGA(16, mode), feature_map(4, 16, 24, 24, mean=100.0, spread=0.1, grad=False)
    for norm in norms_of(block):
        norm.momentum = 1.0
    plain, exact = PlainLWGA(block), PlainLWGA(block).double()
    results = [block(x), plain(x.contiguous()), exact(x.double())]
    variances = zip(*([norm.running_var for norm in norms_of(model)] for model in (block, plain, exact)), strict=True)
    for ours, theirs, truth in [results, *variances]:
        assert ((ours - truth) / truth).abs().max() <= 3 * ((theirs - truth) / truth).abs().max() + 2e-5


@each_mode
@torch.no_grad()
def test_nan_stays_in_its_image(mode):
    block, x = trained(16, mode), feature_map(2, 16, 9, 10, grad=False)
    clean = block(x)
    for channel in range(0, 16, 4):
        spoilt = x.clone()
        spoilt[0, channel, 4, 5] = torch.nan
        result = block(spoilt)
        assert result[0, :, 4, 5].isnan().all()
        assert torch.equal(result[1], clean[1])


@each_mode
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast(mode, dtype):
    block, x = trained(16, mode).train(), feature_map(4, 16, 9, 10, dtype=dtype)
    expected = result_and_gradients(PlainLWGA(block).double(), *widened(x))
    with torch.autocast("cpu", dtype):
        mixed = result_and_gradients(block, x.detach().float().requires_grad_())
    assert {tensor.dtype for tensor in mixed} == {torch.float32}
    half = result_and_gradients(copy.deepcopy(block).to(dtype), x)
    assert {tensor.dtype for tensor in half} == {dtype}
    for actual in (mixed, half):
        assert_all_close(actual[:2], expected[:2], 8 * torch.finfo(dtype).eps)


@each_mode
def test_repeatable_on_several_threads(instruction_set, mode):
    block, x = LWGA(32, mode), feature_map(4, 32, 24, 24)
    for first, second in zip(result_and_gradients(block, x), result_and_gradients(block, x), strict=True):
        assert torch.equal(first, second)


@pytest.mark.parametrize(("channels", "side", "mode"), [(64, 80, "conv"), (128, 40, "pooled"), (256, 20, "full")])
def test_saves_far_less_for_backward(channels, side, mode):
    def saved_bytes(module):
        saved = SavedMemory()
        with saved:
            module(x)
        return saved.bytes

    block, x = LWGA(channels, mode), feature_map(4, channels, side, side)
    assert saved_bytes(from_block(block)) > 2.5 * saved_bytes(block)


@each_mode
def test_second_derivatives_and_transforms(mode):
    block, x = trained(16, mode), feature_map(2, 16, 5, 4)

    def derivatives(module):
        (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        seeds = torch.stack([x, -x.flip(1)]).detach()
        if module is block:
            (batched,) = torch.autograd.grad(module(x), x, seeds, is_grads_batched=True)
        else:  # torch 2.11 cannot batch max_unpool's backward
            batched = torch.stack([torch.autograd.grad(module(x), x, seed)[0] for seed in seeds])
        return [
            batched,
            *torch.autograd.grad(grad.square().sum(), x),
            torch.func.grad(lambda x: module(x).sum())(x.detach()),
        ]

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(PlainLWGA(block))
    assert_all_close(derivatives(block), expected, 1e-4)


@each_mode
def test_compiles_whole(mode):
    block, x = trained(16, mode).train(), feature_map(2, 16, 7, 6)
    twin = copy.deepcopy(block)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(result_and_gradients(compiled, x), result_and_gradients(block, x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(twin.state_dict(), block.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), block.eval()(x))
    torch.compiler.reset()


@pytest.mark.parametrize(("mode", "dynamo"), [("conv", False), ("pooled", False), ("full", False), ("pooled", True)])
@pytest.mark.filterwarnings("ignore")
def test_exports_to_onnx_with_dynamic_sizes(mode, dynamo):
    from tests import onnx_runtime

    block = trained(16, mode)
    proto = onnx_runtime.export(block, (torch.randn(2, 16, 12, 20),), dynamo, 18)
    assert "MaxUnpool" not in onnx_runtime.operators(proto)
    for size in [(12, 20), (21, 21), (11, 21), (1, 2)]:
        x = torch.randn(3, 16, *size)
        assert_all_close([onnx_runtime.run(proto, x)], [block(x)])


@each_mode
def test_empty_batch_meta_device_and_flop_count(mode):
    block = LWGA(16, mode)
    assert block(torch.empty(0, 16, 5, 4)).shape == (0, 16, 5, 4)
    counts = []
    for training in (True, False):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            block.train(training)(torch.randn(1, 16, 6, 6))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 2 * 36 * 5 * 16**2
    assert block.to("meta")(torch.empty(2, 16, 5, 4, device="meta")).shape == (2, 16, 5, 4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="multiple of 16, got 24"):
        LWGA(24)
    with pytest.raises(ValueError, match="conv, pooled, full"):
        LWGA(16, "global")
    for shape in [(1, 32, 4, 4), (16, 4, 4), (1, 16, 0, 4)]:
        with pytest.raises(ValueError, match="expected an N×16×H×W input"):
            LWGA(16)(torch.zeros(shape))
