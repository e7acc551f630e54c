"""The Triton operations inside PyTorch's machinery, and at sizes that only a GPU reaches."""

import itertools

import pytest
import torch

from steelblocks import DLKA, DeformConv2d, RepConv, use_backend
from steelblocks.ops import deform_conv, gate, norm_act
from tests.gpusim import dry_run
from tests.kernels.cases import on_triton, traced_on_triton
from tests.kernels.test_deform_conv import problem
from tests.kernels.test_norm_act import arguments
from tests.maps import feature_map

WINDOW = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1]}
CALLS = {
    "depthwise": lambda: (deform_conv, problem((1, 4, 3, 3), None, (1, 2), padding=0)[1:], WINDOW),
    "dense": lambda: (deform_conv, problem((1, 4, 3, 3), 2, (1, 2), padding=0, layout="contiguous")[1:], WINDOW),
    "norm_act": lambda: (norm_act, arguments((2, 4, 3, 3), "br", skip=True), {"eps": [0.1, 0.1], "activation": "silu"}),
    "gate": lambda: (gate, [feature_map(1, 4, 3, 3) for _ in range(3)], {}),
}
both_kinds = pytest.mark.parametrize("outputs", [None, 48], ids=["depthwise", "dense"])


@pytest.mark.parametrize("name", CALLS)
@traced_on_triton
def test_opcheck(device, name):
    with torch.device(device):
        module, tensors, options = CALLS[name]()
    torch.library.opcheck(module.operation.forward_op, (list(tensors), "triton"), options)


def step(model, x):
    result = model(x)
    return result.detach(), *torch.autograd.grad(result.float().square().sum(), [x, *model.parameters()])


def blocks(device, channels=4):
    model = torch.nn.Sequential(RepConv(channels, channels), DLKA(channels, (3, 1), zero_offsets=False))
    return model.to(device, memory_format=torch.channels_last)


def assert_near(actual, expected, tolerance=1e-4):
    for a, e in zip(actual, expected, strict=True):
        assert (a.to(e) - e).norm() <= tolerance * e.norm()


@traced_on_triton
def test_compiles_with_dynamic_shapes(device):
    model = blocks(device)
    compiled = torch.compile(
        model, fullgraph=True, dynamic=True, backend="aot_eager" if device == "cpu" else "inductor"
    )
    for shape in ((2, 4, 3, 5), (3, 4, 6, 2)):
        with torch.device(device):
            x = feature_map(*shape)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_near(step(compiled, x), step(model, x), 1e-3)


@pytest.mark.parametrize("groups", [1, 4], ids=["dense", "depthwise"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@on_triton
def test_autocast(device, dtype, groups):
    predict, deform = torch.nn.Conv2d(4, 8, 2, device=device), DeformConv2d(4, 4, 2, groups=groups).to(device)
    x = torch.randn(2, 4, 4, 5, device=device)
    with torch.autocast(device, dtype):
        offset = predict(x)
        result = deform(x, offset)
    result.float().sum().backward()
    assert result.dtype == x.dtype
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in (*predict.parameters(), *deform.parameters()))
    with use_backend("reference"):
        assert_near([result], [deform(x, offset.float())], 2e-2)


def on_gpu(outputs, device="cuda"):
    """A step of the deformable convolution, and its tensors."""
    with torch.device(device):
        convolve, *tensors = problem((4, 32, 21, 27), outputs)

    def run():
        result = convolve(*tensors)
        return result.detach(), *torch.autograd.grad(result, tensors, result.detach())

    return run, tensors


def reference_of(run):
    with use_backend("reference"):
        return run()


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("deterministic", [False, True])
def test_cuda_graph(outputs, deterministic):
    run, tensors = on_gpu(outputs)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.use_deterministic_algorithms(deterministic)
    try:
        with torch.cuda.stream(stream):
            run()
        with torch.cuda.graph(graph, stream=stream):
            results = run()
    finally:
        torch.use_deterministic_algorithms(False)
    for _ in range(2):
        tensors[0].detach().normal_()
        tensors[1].detach().neg_()
        graph.replay()
        assert_near(results, reference_of(run))


@pytest.mark.gpu
@both_kinds
def test_side_stream(outputs):
    run, tensors = on_gpu(outputs)
    run()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would now run ahead of the new input
        tensors[0].detach().normal_()
        results = run()
    torch.cuda.synchronize()
    assert_near(results, reference_of(run))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@both_kinds
def test_second_device(outputs):
    run, _ = on_gpu(outputs, "cuda:1")
    assert_near(run(), reference_of(run))
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@both_kinds
def test_gradients_repeat_bit_for_bit(outputs):
    run, tensors = on_gpu(outputs)
    rows, columns = torch.meshgrid(torch.arange(21.0), torch.arange(27.0), indexing="ij")
    tensors[1].detach().copy_(9.3 - torch.stack([rows, columns]).repeat(9, 1, 1))
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = [run() for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def scratch_on_gpu(run):
    """The most bytes that `run()` holds at once, beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    _kept = run()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def scratch_in_dry_run(run):
    with dry_run(), torch.profiler.profile(profile_memory=True) as profile:
        _kept = run()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = list(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    return max(held) - held[-1]


@pytest.mark.parametrize(
    ("device", "scratch_of"), [("cpu", scratch_in_dry_run), pytest.param("cuda", scratch_on_gpu, marks=pytest.mark.gpu)]
)
def test_scratch_memory(device, scratch_of):
    with torch.device(device):
        convolve, *tensors = problem((1, 64, 80, 80), kernel=(7, 7), padding=3)

    def step():
        result = convolve(*tensors)
        return result, torch.autograd.grad(result, tensors, result.detach())

    assert 0 < scratch_of(step) / tensors[0].nbytes < 2


def huge_map(channels):
    """A batch whose last image, at 64 channels, lies past 2³¹ elements."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    return torch.randn(33, 1024, 1024, channels, dtype=torch.float16, device="cuda").permute(0, 3, 1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 64], ids=["dense", "depthwise"])
def test_deformable_convolution_past_2_to_the_31(groups):
    layer = DeformConv2d(64, 64, 1, groups=groups).cuda()

    def last_image(*tensors):
        leaves = [t.detach().requires_grad_() for t in tensors]
        result = layer(*leaves)
        return [t[-1].float() for t in (result.detach(), *torch.autograd.grad(result, leaves, result.detach()))]

    x, offset = huge_map(64), huge_map(2)
    assert_near(last_image(x, offset), last_image(x[-1:].clone(), offset[-1:].clone()), 2e-3)


@pytest.mark.gpu
def test_norm_act_past_2_to_the_31():
    x, ones = huge_map(64), torch.ones(64, device="cuda")
    x[-1] += 33
    result, statistics = norm_act.operation(x, ones, ones, None, None, None, eps=[0.0], activation="none")
    assert_near([*statistics[0], result[-1]], [ones, 33 * ones, (x[-1].float() - 1) / 33**0.5 + 1], 2e-3)
