"""A model's copy for inference."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from steelblocks.inference.folded import FoldedConv, pack
from steelblocks.inference.graphs import GraphReplay
from steelblocks.inference.precision import compute_in_half
from steelblocks.inference.programs import ProgramReplay
from steelblocks.models.detector import Detector
from steelblocks.nn.conv import ConvBnAct, is_ordinary
from steelblocks.nn.deform_conv import DeformConv2d, accelerate
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.norms import fold, is_foldable, is_plain
from steelblocks.nn.repconv import RepConv


def _copy(model: nn.Module) -> nn.Module:
    """`copy.deepcopy` alone refuses a tensor that has a history, such as a pruned weight or a kept activation."""
    kept = [x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor) and not x.is_leaf]
    return copy.deepcopy(model, {id(x): x.detach().clone() for x in kept})


def _fold(module: Any, done: dict[nn.Module, nn.Module]) -> nn.Module:
    """The module with its units folded, or what replaces it. One that is used in two places stays one."""
    if module in done:
        return done[module]
    done[module] = module
    if isinstance(module, RepConv):
        if type(module).forward is RepConv.forward and "forward" not in vars(module) and module.can_merge():
            module.reparameterize()
    elif is_plain(module, ConvBnAct) and is_ordinary(conv := module.conv) and is_foldable(module.bn):
        done[module] = FoldedConv(conv, *fold(conv.weight, conv.bias, module.bn), module.activation)
    else:
        for name, child in module._modules.items():
            if child is not None and name not in getattr(module, "reads_directly", ()):
                module._modules[name] = _fold(child, done)
    if isinstance(module, DLKA | RepConv):
        for conv in filter(is_ordinary, module.modules()):
            pack(conv)
    elif is_plain(module, DeformConv2d) and not module.weight.is_cpu and module.groups == module.weight.shape[0]:
        pack(module)
    elif isinstance(module, Detector):
        module.defer_joins(FoldedConv)
        module.replay = ProgramReplay()
    return done[module]


def _fold_sequence(model: Any) -> None:
    """Only from the root down: any other parent may read a convolution's result before its BatchNorm does."""
    if type(model) is not nn.Sequential:
        return
    for index, layer in enumerate(model):
        _fold_sequence(layer)
        pair: Any = tuple(model[index : index + 2])
        if len(pair) == 2 and is_plain(layer, nn.Conv2d) and is_foldable(pair[1]):
            model[index], model[index + 1] = fuse_conv_bn_eval(*pair), nn.Identity()


def _unpack_state(module: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """safetensors takes only contiguous tensors."""
    state.update({name: x.contiguous() for name, x in state.items() if isinstance(x, Tensor) and x.dim() == 4})


@torch.no_grad()
def deploy(model: nn.Module, half: bool | None = None) -> nn.Module:
    """A copy of any model that gives its evaluation-mode output faster. The original is untouched.

    RepConv's branches are merged, BatchNorm is folded into the convolution before it, and the weights are packed and
    frozen. torchvision's deformable convolutions become ours. A model on a GPU runs from CUDA graphs, with the
    faster of our convolution and cuDNN's in each layer. A detector on a CPU runs from a recording of its kernel calls.

    Args:
        half: Computes an fp32 model in fp16, casting inputs to it and outputs back to fp32. By default, on a GPU.
    """
    deployed = accelerate(_copy(model))
    deployed.eval()  # not chained: some models' `train` returns nothing
    _fold_sequence(deployed)
    deployed = _fold(deployed, {})
    deployed.eval()
    deployed.requires_grad_(False)
    deployed.register_state_dict_post_hook(_unpack_state)
    parameters = list(deployed.parameters())
    devices = {parameter.device for parameter in parameters}
    on_gpu = len(devices) == 1 and parameters[0].is_cuda
    if (on_gpu if half is None else half) and {p.dtype for p in parameters} == {torch.float32}:
        compute_in_half(deployed)
    return GraphReplay(deployed) if on_gpu else deployed
