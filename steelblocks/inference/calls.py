"""Which calls can share a plan."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, cuda, nn

from steelblocks import _torch, backends
from steelblocks.inference.capture import CONSTANTS
from steelblocks.ops.operation import is_plain_call, needs_grad


def _numerics() -> tuple[Any, ...]:
    """torch's settings that choose a GPU's kernel or its precision."""
    cudnn: Any = torch.backends.cudnn
    matmul, attention = torch.backends.cuda.matmul, torch.backends.cuda
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        cudnn.enabled,
        cudnn.deterministic,
        cudnn.benchmark,
        cudnn.conv.fp32_precision,
        cudnn.rnn.fp32_precision,
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
        attention.math_sdp_enabled(),
    )


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def describe(module: nn.Module, args: Any, kwargs: Any) -> tuple[Hashable, list[Tensor]] | None:
    """All that a plan fixes about a call, and the call's tensors, each once. None if no plan can serve it."""
    if len(args) == 1 and type(args[0]) is Tensor and not kwargs:
        leaves, structure = args, None
    else:
        leaves, structure = _torch.tree_flatten((args, kwargs))
    tensors: dict[int, Tensor] = {}
    kinds: list[Any] = []
    for x in leaves:
        if type(x) in CONSTANTS:
            kinds.append((type(x), x))
        elif type(x) is not Tensor or not _torch.is_ordinary_tensor(x) or x.numel() == 0 or vars(x):
            return None
        elif id(x) in tensors:
            kinds.append(list(tensors).index(id(x)))
        else:
            tensors[id(x)] = x
            kinds.append((x.shape, x.stride(), x.dtype, x.get_device()))
    inputs = list(tensors.values())
    if not inputs or not is_plain_call(inputs) or needs_grad(*inputs) or _torch.is_every_module_watched():
        return None
    first = inputs[0]
    if is_on_gpu(first) and not cuda.is_current_stream_capturing():
        settings: Any = _numerics()
    elif first.is_cpu:
        settings = torch.get_num_threads()
    else:
        return None
    if torch.is_autocast_enabled(backends.device_type(first)) or any(x.device != first.device for x in inputs[1:]):
        return None
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), backends.choice.name
    return (id(vars(module)), structure, *kinds, *modes, torch.get_default_device(), settings), inputs
