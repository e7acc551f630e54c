import copy

import pytest
import torch
from torch import nn

from steelblocks import ECA, SobelStem
from tests.gpusim import dry_run
from tests.gpusim.costs import call_counted
from tests.kernels.cases import Case, Limits, checks_of, traced_on_triton
from tests.maps import assert_all_close, feature_map

KERNELS = ["stem_moments", "stem_features", "stem_result", "stem_reduce_backward", "stem_branch_backward"]


def stem(shape, channels=16, frozen=(), eca=True, dtype=torch.float32, grad=False, **image):
    def build():
        block = SobelStem(shape[1], channels, eca=eca)
        for index, (name, child) in enumerate(block.named_children()):
            if name != "eca":
                child.train(name not in frozen)
                child.bn.eps *= 1 + index
                nn.init.uniform_(child.bn.weight, 0.5, 1.5)
                nn.init.normal_(child.bn.bias, 0, 0.3)
                nn.init.normal_(child.bn.running_mean, 0, 0.1)
                nn.init.uniform_(child.bn.running_var, 0.3, 1.5)
        return block.to(dtype), feature_map(*shape, dtype=dtype, grad=grad, **image)

    return build


def only(names, build):
    """Gradients for the parameters of some children alone."""

    def build_frozen():
        block, image = build()
        for name, child in block.named_children():
            child.requires_grad_(name in names)
        return block, image

    return build_frozen


def batch(channels, dtype):
    """A thread of the backward passes takes all the registers that it can have."""
    vectors = ["stem_result", "stem_reduce_backward", "stem_branch_backward"] if channels == 16 else []
    return Case(
        f"batch-{channels}-{'fp16' if dtype else 'tf32'}",
        stem((8, 3, 640, 640), channels),
        autocast=dtype,
        tf32=True,
        tolerance=1e-2,
        large=True,
        limits=Limits(registers=255, vectors=vectors, tensor_cores=KERNELS),
    )


ALL = ("edges", "texture", "fusion", "reduce")
CASES = [
    # These share their compiled passes: no size or stride is 1, or a multiple of 16.
    Case("ragged", stem((2, 3, 13, 21), grad=True)),
    Case("several-strips-and-bands", stem((2, 3, 22, 67)), processors=4),
    Case("partly-frozen", stem((1, 3, 6, 7), frozen=["edges", "fusion"], grad=True)),
    Case("only-the-last-layers", only(["eca", "reduce"], stem((2, 3, 6, 7)))),
    Case("far-from-zero", stem((1, 3, 14, 14), mean=100.0, spread=0.1), backward=False, tolerance=1e-4),
    Case("tf32", stem((2, 3, 13, 21)), tf32=True),
    Case("autocast-fp16", stem((2, 3, 11, 70)), autocast=torch.float16, tolerance=1e-2),
    Case("bf16", stem((2, 3, 12, 12), 32, dtype=torch.bfloat16, grad=True), tolerance=8e-2),
    Case("grey-contiguous", stem((1, 1, 8, 6), 28, layout="contiguous", grad=True)),
    Case("wide-sliced", stem((1, 3, 5, 6), 96, layout="sliced"), tf32=True),
    Case("one-column-without-eca", stem((2, 2, 9, 1), 6, eca=False, layout="transposed", grad=True)),
    # Triton makes a constant of every argument that is 1.
    Case("one-pixel", stem((1, 1, 1, 1), frozen=ALL, grad=True)),
    Case("inference", stem((2, 3, 7, 10), frozen=ALL), backward=False),
    Case("inference-wide", stem((1, 3, 5, 6), 96, ALL), backward=False),
    Case(
        "inference-contiguous-fp16",
        stem((2, 3, 7, 10), 16, ALL, dtype=torch.float16, layout="contiguous"),
        backward=False,
    ),
    Case(
        "widest",
        stem((2, 3, 64, 64), 96, frozen=ALL, dtype=torch.float16),
        tolerance=1e-2,
        large=True,
        limits=Limits(registers=255, spilled=512, architectures=[90]),
    ),
    Case(
        "deployed",
        stem((1, 3, 640, 640), frozen=ALL, dtype=torch.float16),
        backward=False,
        large=True,
        limits=Limits(registers=144, vectors=["stem_result"], tensor_cores=["stem_features", "stem_result"]),
    ),
    batch(16, torch.float16),
    batch(16, None),
    batch(32, torch.float16),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)


def launched(block, train):
    with dry_run() as launches:
        call_counted(launches, block, [(2, 3, 16, 16)], train, torch.float32)
    return [launch if isinstance(launch, str) else launch.kernel.__name__ for launch in launches]


def test_inference_makes_no_launch_of_torchs():
    assert launched(SobelStem(), train=False) == ["stem_pack", "stem_features", "_eca_gates", "stem_result"]


@pytest.mark.parametrize(("channels", "tf32", "fused"), [(32, False, True), (34, False, False), (34, True, True)])
def test_a_wide_stem_trains_fused_in_fp32_only_with_tf32(channels, tf32, fused):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        assert ("stem_reduce_backward" in launched(SobelStem(3, channels), train=True)) == fused


@traced_on_triton
def test_a_compiled_stem_trains_as_an_eager_one(device):
    """The registered operators must describe what the kernels save, and leave the running statistics to the caller."""
    torch.manual_seed(0)
    with torch.device(device):
        eager, image = nn.Sequential(SobelStem(), ECA(16)), feature_map(2, 3, 13, 21, grad=False)
    traced = copy.deepcopy(eager)
    for model in (eager, torch.compile(traced, fullgraph=True, backend="aot_eager")):
        model(image).square().sum().backward()
    assert_all_close([p.grad for p in traced.parameters()], [p.grad for p in eager.parameters()])
    assert_all_close(list(traced.buffers()), list(eager.buffers()))
