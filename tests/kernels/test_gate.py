import torch

from steelblocks.ops.gate import gated_skip
from tests.kernels.cases import Case, Limits, checks_of
from tests.maps import feature_map


def gate(shape, layouts=("channels_last",) * 3, dtypes=(torch.float32,) * 3, needs=(True,) * 3, spread=1.0):
    return lambda: (
        gated_skip,
        *(
            feature_map(*shape, dtype=dtype, layout=layout, grad=need, spread=spread)
            for layout, dtype, need in zip(layouts, dtypes, needs, strict=True)
        ),
    )


CASES = [
    Case("ragged", gate((2, 70, 7, 5))),
    Case("contiguous", gate((2, 9, 19, 15), ["contiguous"] * 3)),
    Case("mixed-layouts", gate((3, 5, 4, 3), ["sliced", "contiguous", "transposed"])),
    Case("mixed-dtypes", gate((1, 8, 3, 3), dtypes=[torch.float32, torch.bfloat16, torch.float16])),
    Case("fp16", gate((1, 8, 3, 3), dtypes=[torch.float16] * 3)),
    Case("saturated", gate((1, 4, 5, 5), spread=200.0)),
    Case("one-value", gate((1, 1, 1, 1))),
    Case("one-column", gate((2, 3, 5, 1), ["contiguous", "sliced", "channels_last"])),
    Case("value-only", gate((1, 3, 4, 4), needs=[False, True, False])),
    Case("logits-only", gate((1, 3, 4, 4), needs=[False, False, True])),
    Case(
        "batch",
        gate((32, 24, 40, 40), dtypes=[torch.float16] * 3),
        large=True,
        limits=Limits(registers=64, vectors=["_gate_forward", "_gate_backward"]),
    ),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)
