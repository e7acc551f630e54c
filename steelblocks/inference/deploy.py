"""A model's copy for inference."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils._pytree import tree_map_only

from steelblocks.inference.folded import FoldedConv, pack
from steelblocks.inference.graphs import GraphReplay
from steelblocks.models.detector import Detector
from steelblocks.nn.conv import ConvBnAct, is_ordinary
from steelblocks.nn.deform_conv import accelerate
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.norms import is_plain, scale_and_shift
from steelblocks.nn.repconv import RepConv


def _can_fold(norm: Any) -> bool:
    return (is_plain(norm, nn.BatchNorm2d) or is_plain(norm, nn.SyncBatchNorm)) and norm.running_var is not None


def _fold_unit(unit: Any) -> nn.Module:
    if is_plain(unit, RepConv) and is_ordinary(merged := unit.merged):
        return FoldedConv(merged, merged.weight, merged.bias, "silu")
    if is_plain(unit, ConvBnAct) and is_ordinary(conv := unit.conv) and _can_fold(unit.bn):
        scale, shift = scale_and_shift(unit.bn)
        bias = shift if conv.bias is None else shift + scale * conv.bias
        return FoldedConv(conv, conv.weight * scale[:, None, None, None], bias, unit.activation)
    return unit


def _fold(module: Any, done: dict[nn.Module, nn.Module]) -> nn.Module:
    """The module with its units folded, or what replaces it. One that is used in two places stays one."""
    if module in done:
        return done[module]
    if isinstance(module, RepConv) and all(_can_fold(norm) for norm in module.norms()):
        module.reparameterize()
    done[module] = folded = _fold_unit(module)
    if folded is not module or isinstance(module, RepConv):
        return folded
    for name, child in module._modules.items():
        if child is not None and name not in getattr(module, "reads_directly", ()):
            module._modules[name] = _fold(child, done)
    if type(module) is nn.Sequential:
        for index in range(len(module) - 1):
            pair: Any = module[index], module[index + 1]
            if is_plain(pair[0], nn.Conv2d) and _can_fold(pair[1]):
                module[index], module[index + 1] = fuse_conv_bn_eval(*pair), nn.Identity()
    elif isinstance(module, DLKA):
        for conv in filter(is_ordinary, module.modules()):
            pack(conv)
    elif isinstance(module, Detector):
        module.defer_joins(FoldedConv)
    return module


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """To the dtype that the weights have now. BatchNorm's, which have one dimension, stay in fp32."""
    return _cast((args, kwargs), next((p.dtype for p in module.parameters() if p.dim() > 1), torch.float16))


def _cast_outputs(module: nn.Module, args: Any, outputs: Any) -> Any:
    return _cast(outputs, torch.float32)


@torch.no_grad()
def deploy(model: nn.Module, half: bool | None = None) -> nn.Module:
    """A copy of any model that gives its evaluation-mode output faster. The original is untouched.

    RepConv's branches are merged, BatchNorm is folded into the convolution before it, and the weights are packed and
    frozen. torchvision's deformable convolutions become ours. A model on a GPU runs from CUDA graphs.

    Args:
        half: Computes an fp32 model in fp16, casting inputs to it and outputs back to fp32. By default, on a GPU.
    """
    deployed = _fold(accelerate(copy.deepcopy(model)).eval(), {}).eval().requires_grad_(False)
    parameters = list(deployed.parameters())
    devices = {parameter.device for parameter in parameters}
    on_gpu = len(devices) == 1 and parameters[0].is_cuda
    if (on_gpu if half is None else half) and {p.dtype for p in parameters} == {torch.float32}:
        for module in deployed.modules():  # fp16 would overflow a variance, and the kernels read either
            if not isinstance(module, nn.modules.batchnorm._BatchNorm):
                module._apply(partial(_cast, dtype=torch.float16), recurse=False)
        deployed.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
        deployed.register_forward_hook(_cast_outputs)
    return GraphReplay(deployed) if on_gpu else deployed
