import pytest
import torch

from steelblocks import ConvBnAct, RepConv
from steelblocks.nn.norms import normalise
from steelblocks.ops import norm_act
from tests.kernels.cases import Case, Limits, checks_of, on_triton
from tests.maps import feature_map


def arguments(shape, modes, layouts=("channels_last",) * 3, skip=False, maps=True, parameters=True, **values):
    """`modes` has a "b" for each branch on batch statistics, and an "r" for each on running ones."""
    tensors, channels = [], shape[1]
    for mode, layout in zip(modes, layouts, strict=False):
        tensors.append(feature_map(*shape, layout=layout, grad=maps, **values))
        tensors += [torch.randn(channels, requires_grad=parameters) for _ in range(2)]
        tensors += [None, None] if mode == "b" else [torch.randn(channels), torch.rand(channels) + 0.5]
    return [*tensors, feature_map(*shape, layout=layouts[-1], **values) if skip else None]


def fused(shape, modes, activation="silu", **settings):
    def call(*tensors):
        return norm_act.operation(*tensors, eps=[1e-3, 1e-2, 1e-5][: len(modes)], activation=activation)

    return lambda: (call, *arguments(shape, modes, **settings))


KERNELS = ["norm_act_moments", "norm_act_forward", "norm_act_sums", "norm_act_backward"]
CASES = [
    Case("one-branch", fused((3, 70, 9, 7), "b")),
    Case("three-branches", fused((2, 5, 13, 11), "bbb", skip=True)),
    Case("contiguous", fused((3, 11, 19, 17), "bb", "gelu", layouts=["contiguous"] * 2, skip=True)),
    Case("mixed-layouts", fused((2, 6, 5, 4), "bbb", "sigmoid", layouts=["sliced", "transposed", "contiguous"])),
    Case("running", fused((2, 9, 5, 4), "rr", "none", skip=True)),
    Case("one-frozen", fused((2, 9, 5, 4), "brb")),
    Case("maps-only", fused((2, 3, 5, 4), "r", parameters=False)),
    Case("parameters-only", fused((2, 3, 5, 4), "bb", maps=False)),
    Case("one-pixel", fused((5, 3, 1, 1), "b")),
    Case("one-channel", fused((1, 1, 5, 1), "b")),
    Case("far-from-zero", fused((2, 4, 30, 30), "b", mean=100.0, spread=0.1), tolerance=2e-4),
    Case("fp16", fused((2, 8, 9, 7), "bb", dtype=torch.float16, skip=True)),
    Case("bf16", fused((2, 8, 9, 7), "b", dtype=torch.bfloat16)),
    Case("repconv", lambda: (RepConv(6, 6), feature_map(2, 6, 7, 5))),
    Case("repconv-relu", lambda: (RepConv(6, 6, activation="relu", identity=False, eps=1e-5), feature_map(2, 6, 7, 5))),
    Case("three-branches-relu", fused((2, 5, 13, 11), "bbb", "relu", skip=True)),
    Case("evaluation", lambda: (ConvBnAct(3, 5).eval(), feature_map(2, 3, 7, 5)), backward=False),
    Case(
        "batch",
        fused((32, 8, 160, 160), "b", dtype=torch.float16),
        large=True,
        limits=Limits(registers=80, vectors=KERNELS),
    ),
    Case(
        "batch-of-three",
        fused((32, 64, 80, 80), "bbb", dtype=torch.bfloat16, skip=True),
        large=True,
        limits=Limits(registers=192, vectors=KERNELS, architectures=[90]),
    ),
    Case(
        "batch-contiguous",
        fused((32, 100, 20, 20), "br", layouts=["contiguous"] * 2),
        large=True,
        limits=Limits(registers=128, vectors=KERNELS, architectures=[90]),
    ),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@on_triton
def test_expanded_gradient(device, layout):
    with torch.device(device):
        tensors = arguments((2, 5, 4, 3), "bb", [layout] * 2)
    leaves = [t for t in tensors if t is not None]
    result = norm_act.operation(*tensors, eps=[1e-3] * 2, activation="silu")[0]
    expected = torch.autograd.grad(result, leaves, torch.ones_like(result), retain_graph=True)
    actual = torch.autograd.grad(result.sum(), leaves)
    torch.testing.assert_close(actual, expected)
    assert len({grad.data_ptr() for grad in actual}) == len(actual)  # clipping scales each in place


@pytest.mark.parametrize(
    ("momentum", "dtype"), [(0.03, torch.float32), (1.0, torch.float32), (None, torch.float32), (0.7, torch.bfloat16)]
)
@on_triton
def test_running_statistics_over_several_steps(device, momentum, dtype):
    """Later steps launch the binaries that the first one found, on other tensors."""
    ours, theirs = (torch.nn.BatchNorm2d(5, momentum=momentum, device=device, dtype=dtype) for _ in range(2))
    for step in range(3):
        with torch.device(device):
            x = feature_map(2, 5, 4, 3, dtype=dtype, mean=step + 1.0)
        versions = [buffer._version for buffer in ours.buffers()]
        tolerance = {"rtol": 2e-2, "atol": 2e-2} if dtype == torch.bfloat16 else {}
        torch.testing.assert_close(normalise([x], [ours]), theirs(x), **tolerance)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)
        assert all(buffer._version > version for buffer, version in zip(ours.buffers(), versions, strict=True))
