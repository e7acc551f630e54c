"""The kernels that only a deployed model uses: the convolution's epilogue, and box decoding."""

from functools import partial

import torch

from steelblocks.models.head import decode
from steelblocks.ops.conv import conv2d
from tests.kernels.cases import Case, Limits, checks_of
from tests.maps import feature_map


def epilogue(n, channels, size, activation="silu", layout="channels_last", dtype=torch.float32, skip=True):
    def convolve(input, weight, bias, skip):
        return conv2d(input, weight, bias, padding=(1, 1), activation=activation, skip=skip)

    tensor = partial(feature_map, dtype=dtype, grad=False)
    return lambda: (
        convolve,
        tensor(n, 4, size, size + 1, layout=layout),
        tensor(channels, 4, 3, 3, layout=layout),
        torch.randn(channels, dtype=dtype) if activation != "none" else None,
        tensor(n, channels, size, size + 1, layout="sliced") if skip else None,
    )


def levels(n, classes, size, dtype=torch.float32, layout="channels_last"):
    def maps(channels):
        shapes = [(n, channels, size * scale, 3 * scale) for scale in (4, 2, 1)]
        return [feature_map(*shape, dtype=dtype, layout=layout, spread=4.0, grad=False) for shape in shapes]

    return lambda: (decode, maps(64), maps(classes))


inference = partial(Case, backward=False)
CASES = [
    inference("epilogue", epilogue(2, 70, 5)),
    inference("epilogue-contiguous", epilogue(2, 5, 6, "gelu", "contiguous", skip=False)),
    inference("epilogue-skip-only", epilogue(1, 3, 2, "none")),
    inference("epilogue-half", epilogue(8, 64, 80, dtype=torch.float16), large=True, limits=Limits(registers=64)),
    inference("decode", levels(2, 37, 1)),
    inference("decode-one-class", levels(1, 1, 2, torch.bfloat16, "contiguous"), tolerance=1e-5),
    inference(
        "decode-half", levels(4, 80, 20, torch.float16), large=True, limits=Limits(vectors=["_decode"], registers=128)
    ),
]
test_interpreted, test_on_gpu, test_compiled = checks_of(CASES)
