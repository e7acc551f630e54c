"""An fp32 model that computes in fp16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks import _torch


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return _torch.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def store_in_half(model: nn.Module) -> None:
    for module in model.modules():  # fp16 would overflow a variance, and the kernels read either
        if not isinstance(module, _torch.BatchNorm):
            _torch.convert_own_tensors(module, partial(_cast, dtype=torch.float16))


def call_in_half(forward: Callable[..., Any], model: nn.Module, args: Any, kwargs: Any) -> Any:
    """Inputs get the dtype that the weights have now. BatchNorm's, which have one dimension, stay in fp32.

    A model that mixes in fp32 tensors of its own making is refused by torch, and from then on runs under autocast.
    """
    weight = next((p for p in model.parameters() if p.dim() > 1), None)
    args, kwargs = _cast((args, kwargs), torch.float16 if weight is None else weight.dtype)
    is_half = weight is not None and weight.dtype.itemsize == 2
    if not (is_half and "_needs_autocast" in vars(model)):
        try:
            return _cast(forward(*args, **kwargs), torch.float32)
        except RuntimeError:
            if not is_half:
                raise
    assert weight is not None
    with torch.autocast(weight.device.type, weight.dtype):
        result = forward(*args, **kwargs)
    vars(model)["_needs_autocast"] = True
    return _cast(result, torch.float32)
