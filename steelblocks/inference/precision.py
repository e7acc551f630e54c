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
    """Inputs get the dtype that the weights have now. BatchNorm's, which have one dimension, stay in fp32."""
    args, kwargs = _cast((args, kwargs), next((p.dtype for p in model.parameters() if p.dim() > 1), torch.float16))
    return _cast(forward(*args, **kwargs), torch.float32)
