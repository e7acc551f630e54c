import torch

from steelblocks import ECA
from tests.kernels.cases import Case, Limits, checks_of
from tests.maps import feature_map


def eca(shape, kernel_size=None, **options):
    return lambda: (ECA(shape[1], kernel_size), feature_map(*shape, mean=0.5, **options))


CASES = [
    Case("several-tiles-to-a-program", eca((2, 70, 11, 13))),
    Case("five-taps-contiguous", eca((3, 130, 5, 4), layout="contiguous")),
    Case("sliced-bf16", eca((2, 9, 4, 3), layout="sliced", dtype=torch.bfloat16)),
    Case("transposed-fp16", eca((2, 8, 3, 5), layout="transposed", dtype=torch.float16)),
    Case("more-taps-than-channels", eca((2, 20, 3, 4), 33)),
    Case("one-value", eca((2, 1, 1, 1))),
    Case("weight-only", eca((1, 8, 3, 3), grad=False)),
    Case(
        "batch",
        eca((32, 64, 80, 80), dtype=torch.float16),
        large=True,
        limits=Limits(registers=96, vectors=["_eca_sums", "_eca_scale"]),
    ),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)
