from functools import partial

import torch

from steelblocks import LWGA
from tests.kernels.cases import Case, Limits, checks_of
from tests.lwga_calls import attention_call, blend_call, mlp_call, pool_call, strips_call, tied_map, unpool_call
from tests.maps import feature_map

FP16, BF16 = torch.float16, torch.bfloat16


def case(name, build, *args, backward=True, tolerance=None, **settings):
    return Case(name, partial(build, *args, **settings), backward=backward, tolerance=tolerance)


def full_size(name, build, *args, limits, backward=True, dtype=FP16, **settings):
    return Case(name, partial(build, *args, dtype=dtype, **settings), backward=backward, large=True, limits=limits)


def block(channels, mode, *shape, training=True, **values):
    return LWGA(channels, mode).train(training), feature_map(shape[0], channels, *shape[1:], **values)


MLP = ["mlp_moments", "mlp_forward", "mlp_backward"]
ATTENTION = ["_attention_forward", "_attention_query_grads", "_attention_key_grads"]
CASES = [
    case("gate", mlp_call, (2, 12, 9, 11), "gate", layout="sliced"),
    case("gate-running", mlp_call, (1, 4, 5, 3), "gate", batch=False, learns=False),
    case("gate-bf16", mlp_call, (2, 8, 5, 3), "gate", dtype=BF16),
    case("mlp", mlp_call, (3, 4, 7, 9)),
    case("mlp-wide", mlp_call, (1, 36, 3, 5), layout="contiguous"),
    case("mlp-weights-only", mlp_call, (2, 4, 3, 5), dtype=FP16, grad=False),
    case("mlp-skip", mlp_call, (2, 12, 7, 5), "skip", batch=False, backward=False),
    case("mlp-far-from-zero", mlp_call, (2, 4, 9, 9), mean=100.0, spread=0.1, backward=False, tolerance=1e-3),
    case("strips", strips_call, (1, 4, 19, 8), layout="sliced"),
    case("strips-ties", strips_call, (1, 20, 3, 5), make=tied_map, layout="contiguous"),
    case("strips-thin", strips_call, (2, 4, 1, 2), batch=False, dtype=BF16),
    case("attention", attention_call, (2, 20, 5, 7), layout="sliced"),
    case("attention-long", attention_call, (1, 4, 7, 10), dtype=FP16),
    case("attention-sharp", attention_call, (1, 8, 3, 5), spread=6.0, layout="contiguous", tolerance=3e-4),
    case("pool", pool_call, (2, 70, 9, 11), make=tied_map, layout="sliced"),
    case("pool-thin", pool_call, (2, 4, 1, 5), dtype=BF16),
    case("unpool", unpool_call, (2, 12, 19, 15), make=tied_map, layout="contiguous"),
    case("unpool-thin", unpool_call, (2, 4, 3, 1), dtype=FP16),
    case("blend", blend_call, (2, 6, 9, 5), make=tied_map, layout="sliced"),
    case("blend-thin", blend_call, (2, 2, 1, 3), dtype=BF16),
    case("block-conv", block, 16, "conv", 3, 3, 4, tolerance=2e-4),
    case("block-full-inference", block, 16, "full", 1, 2, 3, training=False, layout="contiguous", backward=False),
    Case("block-pooled-autocast", partial(block, 16, "pooled", 2, 2, 3, training=False), autocast=FP16, tolerance=2e-2),
    Case("block-batch", partial(block, 128, "pooled", 8, 40, 40), large=True, tolerance=2e-3),
    full_size("gate-batch", mlp_call, (32, 16, 80, 80), "gate", limits=Limits(vectors=MLP, tensor_cores=MLP)),
    full_size("mlp-batch", mlp_call, (32, 64, 20, 20), limits=Limits(vectors=MLP, tensor_cores=MLP)),
    full_size("mlp-inference", mlp_call, (1, 32, 40, 40), "skip", batch=False, backward=False, limits=Limits()),
    full_size("pool-batch", pool_call, (32, 32, 40, 40), dtype=BF16, limits=Limits(vectors=["_read_at_maxima"])),
    full_size("attention-batch", attention_call, (32, 64, 20, 20), limits=Limits(tensor_cores=ATTENTION)),
    full_size("strips-batch", strips_call, (32, 16, 80, 80), limits=Limits(vectors=["_apply_gate", "_filter"])),
    full_size("unpool-batch", unpool_call, (32, 16, 80, 80), limits=Limits(vectors=["_add_at_maxima"])),
    full_size("blend-batch", blend_call, (32, 8, 40, 40), limits=Limits()),
]
test_interpreted, test_on_gpu, test_compiled = checks_of(CASES)
