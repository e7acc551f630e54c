import torch
from torch import nn

from steelblocks import SobelStem
from tests.kernels.cases import Case, Limits, checks_of
from tests.maps import feature_map

KERNELS = ["stem_moments", "stem_features", "stem_result", "stem_reduction_sums", "stem_branch_gradient"]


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


ALL = ("edges", "texture", "fusion", "reduce")
CASES = [
    Case("ragged", stem((2, 3, 13, 21), grad=True)),
    Case("several-tiles-to-a-program", stem((2, 3, 22, 26))),
    Case("grey-contiguous", stem((1, 1, 8, 6), 28, layout="contiguous", grad=True)),
    Case("wide-sliced", stem((1, 3, 5, 6), 96, layout="sliced")),
    Case("one-column-without-eca", stem((2, 2, 9, 1), 6, eca=False, layout="transposed", grad=True)),
    Case("partly-frozen", stem((1, 3, 6, 7), frozen=["edges", "fusion"], grad=True)),
    # Triton makes a constant of every argument that is 1.
    Case("one-pixel", stem((1, 1, 1, 1), frozen=ALL, grad=True), limits=Limits(spilled=64, architectures=[80])),
    Case("inference", stem((2, 3, 7, 10), frozen=ALL), backward=False, limits=Limits(spilled=16, architectures=[90])),
    Case(
        "inference-contiguous-fp16",
        stem((2, 3, 7, 10), 16, ALL, dtype=torch.float16, layout="contiguous"),
        backward=False,
    ),
    Case("autocast-fp16", stem((2, 3, 12, 12)), autocast=torch.float16, tolerance=1e-2),
    Case("bf16", stem((2, 3, 12, 12), dtype=torch.bfloat16, grad=True), tolerance=8e-2),
    Case("far-from-zero", stem((1, 3, 14, 14), mean=100.0, spread=0.1), backward=False, tolerance=1e-4),
    Case(
        "widest",
        stem((2, 3, 64, 64), 96, frozen=ALL, dtype=torch.float16),
        tolerance=1e-2,
        large=True,
        limits=Limits(spilled=512, architectures=[90]),
    ),
    Case(
        "batch",
        stem((32, 3, 640, 640)),
        autocast=torch.float16,
        tolerance=1e-2,
        large=True,
        limits=Limits(spilled=64, vectors=KERNELS[2:], tensor_cores=KERNELS),
    ),
]
test_interpreted, test_on_gpu, test_compiled = checks_of(CASES)
