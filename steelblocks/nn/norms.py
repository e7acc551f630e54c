"""How the fused operations read, and keep up, the BatchNorm modules that blocks own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.ops import norm_act
from steelblocks.ops.conv import add_epilogue
from steelblocks.ops.folding import Terms
from steelblocks.ops.track import Running


def make_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """True if a kernel may stand in for calling `module`: no host has replaced it, wrapped it or hooked it."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    return not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_fusable(norm: Any) -> bool:
    """False for SyncBatchNorm, a norm that lacks some of its tensors, and any other that must be called as a module."""
    if not is_plain(norm, nn.BatchNorm2d):
        return False
    get = norm._buffers.get
    incomplete = get("running_mean") is None or get("running_var") is None or get("num_batches_tracked") is None
    if incomplete and (norm.track_running_stats or norm.running_mean is not None or norm.running_var is not None):
        return False
    weight, bias = _affine(norm)
    return weight is not None and bias is not None


def _affine(norm: Any) -> tuple[Any, Any]:
    """A module's attributes take several times as long, but a wrapper such as FSDP may have put the tensors there."""
    table = norm._parameters
    return (table["weight"], table["bias"]) if "weight" in table and "bias" in table else (norm.weight, norm.bias)


def uses_batch(norm: Any) -> bool:
    return norm.training or norm.running_mean is None


def norm_tensors(norm: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Weight, bias, mean and variance for an operation; the last two are None where the batch's are to be used."""
    if norm.training or (mean := norm.running_mean) is None:
        return *_affine(norm), None, None
    if torch.is_grad_enabled():  # autograd saves them, and a training call may update them before backward
        return *_affine(norm), mean.clone(), norm.running_var.clone()
    return *_affine(norm), mean, norm.running_var


def running_of(norm: Any, count: int) -> Running | None:
    """For an operation that normalises `count` values a channel: the buffers that BatchNorm would move, if any."""
    if count == 1 and uses_batch(norm):
        raise ValueError("BatchNorm expected more than 1 value per channel when training, got a single 1×1 map")
    if not (norm.training and norm.track_running_stats):
        return None
    buffers, momentum = norm._buffers, None if norm.momentum is None else float(norm.momentum)
    return Running(buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"], momentum, count)


def is_foldable(norm: Any) -> bool:
    kinds = (nn.BatchNorm2d, nn.SyncBatchNorm)
    return any(is_plain(norm, kind) for kind in kinds) and norm.running_var is not None


def terms_of(norm: Any) -> Terms:
    return Terms(norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)


def normalise(
    inputs: Sequence[Tensor], norms: Sequence[Any], activation: str = "none", skip: Tensor | None = None
) -> Tensor:
    """activation(Σ norm(input)) + skip, in one operation where a kernel can stand in for the modules."""
    first = inputs[0]
    backend = norm_act.operation.backend(first)
    if backend == "reference" or not all(map(is_fusable, norms)):
        total, *others = [norm(x) for x, norm in zip(inputs, norms, strict=True)]
        return add_epilogue(sum(others, total), activation, skip)
    if len(inputs) > 1 and len({x.dtype for x in inputs}) > 1:  # under autocast, RepConv's third branch is not lowered
        first, *_ = inputs = [x.float() for x in inputs]
    shape, tensors, eps, running = first.shape, [], [], []
    for x, norm in zip(inputs, norms, strict=True):
        tensors += [x, *norm_tensors(norm)]
        eps.append(norm.eps)
        running.append(running_of(norm, first.numel() // shape[1]))
    fused_skip = skip if skip is not None and (skip.dtype, skip.shape) == (first.dtype, shape) else None
    tensors.append(fused_skip)
    result = norm_act.operation.run(backend, tensors, {"eps": eps, "activation": activation}, running)[0]
    return result if skip is fused_skip else result + skip
