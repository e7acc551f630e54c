from functools import partial

import pytest
import torch

from steelblocks import LWGA, use_backend
from steelblocks.ops.lwga.attention import attention
from tests.kernels.cases import Case, Limits, checks_of, compare, on_triton, traced_on_triton
from tests.lwga_calls import attention_call, pool_call, selective_call, strips_call, tied_map, unpool_call
from tests.maps import assert_all_close, feature_map, laid_out, result_and_gradients, widened

FP16, BF16 = torch.float16, torch.bfloat16


def case(name, build, *args, backward=True, tolerance=None, tf32=False, **settings):
    return Case(name, partial(build, *args, **settings), backward=backward, tolerance=tolerance, tf32=tf32)


def full_size(name, build, shape, limits, dtype=FP16):
    return Case(name, partial(build, shape, dtype=dtype), large=True, limits=limits, tf32=True)


def block(channels, mode, *shape, training=True, **values):
    return LWGA(channels, mode).train(training), feature_map(shape[0], channels, *shape[1:], **values)


ATTENTION = ["_attention_forward", "_attention_query_grads", "_attention_key_grads"]
CASES = [
    case("strips", strips_call, (2, 4, 25, 59), make=tied_map, layout="sliced"),
    case("strips-running-weights-only", strips_call, (2, 4, 7, 8), batch=False, grad=False, layout="sliced"),
    case("strips-fp16", strips_call, (1, 16, 9, 4), dtype=FP16),
    case("strips-wide-frozen", strips_call, (2, 36, 4, 2), batch=False, learns=False, dtype=BF16, layout="contiguous"),
    case("attention", attention_call, (2, 20, 5, 7), layout="sliced"),
    case("attention-tf32", attention_call, (1, 4, 5, 7), tf32=True),
    case("attention-long", attention_call, (1, 64, 7, 10), dtype=FP16),
    case("attention-bf16", attention_call, (1, 8, 3, 5), dtype=BF16, layout="contiguous"),
    case("pool", pool_call, (2, 70, 9, 11), make=tied_map, layout="sliced"),
    case("pool-thin", pool_call, (2, 32, 1, 5), dtype=BF16),
    case("unpool", unpool_call, (2, 12, 19, 15), make=tied_map, layout="contiguous"),
    case("unpool-thin", unpool_call, (2, 16, 3, 1), dtype=FP16),
    case("selective", selective_call, (2, 4, 45, 23), make=tied_map, layout="sliced", weight_layout="contiguous"),
    case("selective-wide", selective_call, (1, 68, 4, 7), layout="contiguous"),
    case("selective-relu", selective_call, (2, 4, 5, 6), activation="relu"),
    case("selective-tf32", selective_call, (2, 4, 5, 6), grad=False, tf32=True),
    case("selective-fp16", selective_call, (1, 16, 7, 6), dtype=FP16),
    case("selective-bf16", selective_call, (2, 4, 6, 3), dtype=BF16),
    case("block-conv", block, 16, "conv", 3, 3, 4, tolerance=2e-4),
    case("block-full-inference", block, 16, "full", 1, 2, 3, training=False, layout="contiguous", backward=False),
    Case("block-pooled-autocast", partial(block, 16, "pooled", 2, 2, 3, training=False), autocast=FP16, tolerance=2e-2),
    Case("block-batch", partial(block, 128, "pooled", 8, 40, 40), large=True, tolerance=2e-3),
    full_size("pool-batch", pool_call, (32, 32, 40, 40), dtype=BF16, limits=Limits(vectors=["_read_at_maxima"])),
    full_size("attention-batch", attention_call, (32, 64, 20, 20), limits=Limits(168, tensor_cores=ATTENTION)),
    full_size("strips-batch", strips_call, (32, 16, 80, 80), limits=Limits(registers=192)),
    full_size("unpool-batch", unpool_call, (32, 16, 80, 80), limits=Limits(vectors=["_add_at_maxima"])),
    full_size("selective-batch", selective_call, (32, 16, 80, 80), limits=Limits()),
    full_size("selective-batch-fp32", selective_call, (32, 32, 40, 40), dtype=torch.float32, limits=Limits(192)),
]
test_emulated, test_on_gpu, test_compiled = checks_of(CASES)
each_windowed = pytest.mark.parametrize(
    "build", [strips_call, partial(selective_call, weight_layout="contiguous")], ids=["strips", "selective"]
)


@pytest.mark.parametrize("size", [(1, 1), (1, 5), (2, 7), (3, 2), (4, 6)], ids=str)
@each_windowed
def test_sides_too_short_for_the_windows(build, size):
    compare(case("thin", build, (5, 4, *size), layout="sliced"), "cpu")


def test_the_selective_kernel_with_frozen_weights():
    compare(
        case("frozen", selective_call, (1, 4, 4, 5), learns=False, layout="sliced", weight_layout="contiguous"), "cpu"
    )


def with_overflowing_first_keys(*shape):
    """The scores of a whole tile of keys are −∞, and the others' are ordinary."""
    qkv = torch.randn(shape)
    queries, keys, _ = qkv.flatten(2).chunk(3, 1)
    queries.fill_(2.0**64)
    keys.mul_(2.0**-64)[..., :32] = -(2.0**64)
    return qkv


HARD_INPUTS = {
    "sharp": lambda *shape: torch.randn(shape) * 6,
    "one-hot": lambda *shape: torch.randn(shape) * 100,
    "huge": lambda *shape: torch.randn(shape) * 1e9,
    "16-bit": lambda *shape: torch.randint(1 << 16, shape).float(),
    "16-bit-tied": lambda *shape: torch.randint(2, shape) * 65535.0,
    "flat": lambda *shape: torch.full(shape, 30000.0),
    "nearly-overflowing": lambda *shape: torch.randn(shape).clamp(-1, 1) * 1.2e19,
    "overflowing": with_overflowing_first_keys,
}


@pytest.mark.parametrize("make", HARD_INPUTS.values(), ids=HARD_INPUTS)
@on_triton
def test_attention_is_as_exact_as_plain_fp32(device, make):
    def passes(qkv):
        result, grad = result_and_gradients(attention, qkv)
        return [result, *grad.chunk(3, 1)]

    qkv = laid_out(make(1, 60, 5, 7).to(device), "sliced").requires_grad_()
    with use_backend("reference"):
        plain, exact = passes(qkv), passes(*widened(qkv))
    for ours, theirs, truth in zip(passes(qkv), plain, exact, strict=True):
        assert (ours - truth).abs().max() <= 4 * (theirs - truth).abs().max() + 1e-6 * truth.abs().max()


@on_triton
def test_attention_averages_the_largest_values(device):
    qkv = torch.zeros(1, 60, 5, 7, device=device)
    qkv[:, 40:] = 3e38
    assert_all_close([attention(laid_out(qkv, "sliced"))], [qkv[:, 40:]])


@each_windowed
@traced_on_triton
def test_opcheck(device, build):
    """Only Triton saves these operations' extra tensors, so the CPU's checks do not see their fakes."""
    with torch.device(device):
        call, *tensors = build((2, 4, 4, 5), layout="sliced")
    torch.library.opcheck(call.operation.forward_op, (tensors, "triton"), call.options)
