import functools

import torch

from steelblocks import DLKA, deform_conv2d
from tests.kernels.cases import Case, Limits, checks_of
from tests.maps import feature_map, laid_out

NAMES = ("input", "offset", "weight", "bias", "mask")


def convolve(input, offset, weight, bias, mask, **window):
    return deform_conv2d(input, offset, weight, bias, mask=mask, **window)


def problem(
    shape,
    outputs=None,
    kernel=(3, 3),
    groups=1,
    offset_groups=1,
    *,
    stride=1,
    padding=1,
    dilation=1,
    dtype=torch.float32,
    others=None,
    layout="channels_last",
    needs=NAMES,
    plain=False,
    step=1 / 64,
):
    """A function and its five tensors. Without `outputs` it is depthwise; `plain` leaves out the bias and the mask.

    Offsets are multiples of `step`, so that a position falls on the same side of a pixel in fp32 and in fp64.
    """
    n, channels = shape[:2]
    outputs, groups = (channels, channels) if outputs is None else (outputs, groups)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    input, others = feature_map(*shape, dtype=dtype, layout=layout), others or dtype
    weight = (torch.randn(outputs, channels // groups, *kernel) / 4).to(others)
    blank = torch.empty(1, 1, *shape[2:], device="meta"), torch.empty(1, 1, *kernel, device="meta")
    size = torch.conv2d(*blank, **window).shape[2:]
    taps = offset_groups * kernel[0] * kernel[1]
    offset = laid_out(((torch.randn(n, 2 * taps, *size) * 1.5 / step).round() * step).to(others), layout)
    bias = None if plain else torch.randn(2 * outputs, dtype=others)[::2]
    mask = None if plain else laid_out(torch.rand(n, taps, *size, dtype=others), layout)
    tensors = zip(NAMES, (input, offset, weight, bias, mask), strict=True)
    return functools.partial(convolve, **window), *(
        t if t is None else t.detach().requires_grad_(name in needs) for name, t in tensors
    )


def case(name, *args, large=False, limits=None, tf32=False, **kwargs):
    return Case(
        name, functools.partial(problem, *args, **kwargs), large=large or bool(limits), limits=limits, tf32=tf32
    )


def dlka(*shape):
    block = DLKA(shape[1], (3, 3))
    for stage in (block.near, block.far):
        torch.nn.init.uniform_(stage.offset.bias, -2, 2)
    return block, feature_map(*shape)


HALF, BRAIN = torch.float16, torch.bfloat16
DEPTHWISE = ["depthwise_forward", "depthwise_backward", "drain_cells"]
DENSE = ["dense_forward", "dense_backward", "dense_weight_gradient"]
ODD = {"kernel": (2, 3), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)}
CASES = [
    case("depthwise", (2, 5, 7, 6)),
    case("depthwise-odd-window", (2, 6, 7, 4), offset_groups=2, layout="contiguous", **ODD),
    case("depthwise-per-channel", (1, 18, 3, 4), kernel=(1, 2), offset_groups=18, layout="sliced"),
    case("depthwise-chunks", (2, 136, 2, 2), kernel=(1, 2), padding=0, layout="transposed"),
    case("depthwise-runs", (3, 64, 13, 11), kernel=(1, 1), padding=0, plain=True),
    case("depthwise-cells", (2, 40, 4, 3), offset_groups=2),
    case("depthwise-cells-input-only", (1, 136, 2, 1), needs=["input"], plain=True, layout="contiguous"),
    case("depthwise-whole-offsets", (1, 16, 4, 5), step=1, plain=True),
    case("depthwise-offset-only", (1, 3, 4, 5), needs=["offset"]),
    case("depthwise-parameters-only", (1, 3, 4, 5), needs=["weight", "bias"]),
    case("depthwise-one-value", (1, 1, 1, 1)),
    case("depthwise-fp16", (1, 16, 4, 5), dtype=HALF),
    case("depthwise-bf16-and-fp32", (1, 8, 4, 5), dtype=BRAIN, others=torch.float32),
    case("depthwise-cells-bf16", (1, 16, 4, 5), dtype=BRAIN),
    case("dense", (2, 5, 7, 6), 7),
    case("dense-tf32", (1, 5, 4, 5), 7, tf32=True),
    case("dense-odd-window", (2, 6, 7, 4), 4, offset_groups=2, layout="contiguous", **ODD),
    case("dense-wide", (1, 40, 3, 3), 140, (1, 2), layout="sliced"),
    case("dense-tap-sets", (2, 64, 3, 2), 5, (2, 2), layout="contiguous"),
    case("dense-tap-sets-fp16", (1, 64, 2, 2), 8, (2, 2), padding=0, dtype=HALF),
    case("dense-tap-sets-bf16", (1, 64, 2, 2), 8, (2, 2), padding=0, dtype=BRAIN),
    case("dense-runs", (3, 4, 17, 15), 3, (1, 1), padding=0, plain=True),
    case("dense-per-channel", (1, 18, 3, 4), 3, (2, 1), offset_groups=18),
    case("dense-whole-offsets", (1, 3, 4, 5), 2, step=1, plain=True),
    case("dense-mask-only", (1, 3, 4, 5), 2, needs=["mask"]),
    case("dense-weight-only", (1, 3, 4, 5), 2, needs=["weight"]),
    case("dense-fp16-and-fp32", (1, 16, 4, 5), 8, dtype=HALF, others=torch.float32),
    case("dense-bf16", (1, 24, 4, 5), 8, (2, 2), offset_groups=3, dtype=BRAIN),
    case("grouped-shared-offsets", (2, 12, 3, 4), 6, (1, 2), 3),
    case("grouped-finer-offsets", (1, 12, 3, 4), 4, (1, 2), 2, 6, layout="transposed"),
    case("grouped-crossing-offsets", (1, 12, 3, 4), 6, (1, 2), 2, 3),
    case("depth-multiplier", (1, 3, 3, 4), 6, (1, 2), 3),
    Case("dlka", lambda: dlka(1, 4, 5, 4)),
    case(
        "depthwise-batch",
        (32, 128, 40, 40),
        kernel=(5, 5),
        padding=2,
        dtype=HALF,
        others=torch.float32,
        plain=True,
        limits=Limits(registers=128, vectors=DEPTHWISE),
    ),
    case(
        "dense-batch", (32, 64, 80, 80), 64, dtype=HALF, limits=Limits(registers=184, vectors=DENSE, tensor_cores=DENSE)
    ),
    case(
        "dense-deep",
        (1, 256, 20, 20),
        256,
        layout="contiguous",
        limits=Limits(registers=208, tensor_cores=DENSE, architectures=[90]),
    ),
    case(
        "dense-one-pixel",
        (1, 3, 1, 1),
        5,
        offset_groups=3,
        dtype=BRAIN,
        limits=Limits(registers=160, architectures=[80]),
    ),
    case("dense-deep-bf16", (4, 512, 7, 7), 512, offset_groups=8, dtype=BRAIN, large=True),
    case("depthwise-dilated", (8, 256, 20, 20), kernel=(7, 7), padding=6, dilation=2, dtype=BRAIN, large=True),
    case("depthwise-deep", (4, 520, 21, 19), layout="contiguous", large=True),
    case("depthwise-shallow", (2, 3, 320, 317), stride=2, large=True),
    case("grouped-batch", (8, 96, 33, 41), 48, groups=4, offset_groups=6, dtype=HALF, large=True),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)
