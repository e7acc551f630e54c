"""An fp32 model that computes in fp16."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """To the dtype that the weights have now. BatchNorm's, which have one dimension, stay in fp32."""
    return _cast((args, kwargs), next((p.dtype for p in module.parameters() if p.dim() > 1), torch.float16))


def _cast_outputs(module: nn.Module, args: Any, outputs: Any) -> Any:
    return _cast(outputs, torch.float32)


def compute_in_half(model: nn.Module) -> None:
    for module in model.modules():  # fp16 would overflow a variance, and the kernels read either
        if not isinstance(module, nn.modules.batchnorm._BatchNorm):
            module._apply(partial(_cast, dtype=torch.float16), recurse=False)
    model.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
    model.register_forward_hook(_cast_outputs)


def as_first_seen(model: nn.Module, inputs: Any) -> Any:
    """Inputs in the dtype that a call casts them to before any other code sees them."""
    casts = next(iter(model._forward_pre_hooks.values()), None) is _cast_inputs
    return _cast_inputs(model, inputs, {})[0] if casts else inputs
