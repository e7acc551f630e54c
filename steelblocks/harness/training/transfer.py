"""Starting a detector from another's weights, and from its function wherever the new architecture can hold that.

The source's tensors are rewritten to the new model's names and shapes, and those that then fit are copied. A branch
that the source lacks starts at zero.
"""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelblocks.harness.checkpoint import Checkpoint
from steelblocks.models import Detector
from steelblocks.models.blocks import Attention, PSABlock
from steelblocks.nn.conv import ConvBnAct
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.lwga import LWGA
from steelblocks.nn.repconv import RepConv
from steelblocks.nn.sdep import SDEP
from steelblocks.ops.edges import laplacian_kernels

State = dict[str, Tensor]

_CLASS_ROWS = re.compile(r"model\.23\.cv3\.\d\.2\.(weight|bias)")
# Layers whose channels keep their meaning when more follow: the class branches, and the join of a C3k2's units.
_MAY_GROW = re.compile(r"model\.(23\.cv3\..*|\d+\.cv2\.conv\.weight)")
# The last layers of each block's added branches. With their parameters at zero a branch adds nothing, and still learns.
_BRANCH_ENDS: dict[type, Callable[[Any], list[Any]]] = {
    Attention: lambda block: [block.proj.bn],
    DLKA: lambda block: [block.project_out or block.far.deform],
    LWGA: lambda block: [block.mix.out_norm],
    PSABlock: lambda block: [block.ffn[1].bn],
    RepConv: lambda block: [block.point.bn, block.identity],
    SDEP: lambda block: [block.depthwise.bn],
}


def _zero(*layers: nn.Module | None) -> None:
    for layer in filter(None, layers):
        for parameter in layer.parameters():
            parameter.zero_()


def _convert_units(old: State, source: Detector, model: Detector) -> Sequence[nn.Module]:
    """Between ConvBnAct and RepConv, merged or not. Gives the BatchNorms that now only add a merged filter's bias."""
    layers, adders = dict(model.named_modules()), []
    for name, before in source.named_modules():
        after: Any = layers.get(name)
        if isinstance(after, RepConv):
            name, after = f"{name}.dense", after.dense
            if isinstance(before, ConvBnAct):
                old |= before.state_dict(prefix=f"{name}.")
            elif isinstance(before, RepConv) and before.merged is None:
                continue
        if isinstance(before, RepConv) and isinstance(after, ConvBnAct):
            block: Any = copy.deepcopy(before)
            block.reparameterize()
            weight, bias = block.merged.weight, block.merged.bias
            one = torch.ones_like(bias)
            norm = {"weight": one, "bias": bias, "running_mean": 0 * one, "running_var": one - after.bn.eps}
            if weight.shape[:2] == after.conv.weight.shape[:2]:
                old |= {f"{name}.conv.weight": weight} | {f"{name}.bn.{key}": value for key, value in norm.items()}
                adders.append(after.bn)
    return adders


def _convert_kernels(old: State, new: State) -> None:
    """Pads or crops each filter about its centre, and DLKA's offsets with the taps that they move."""
    for name in old.keys() & new.keys():
        tensor, like = old[name], new[name]
        if ".offset." in name:
            before, after = (round((len(x) / 2) ** 0.5) for x in (tensor, like))
            by_tap = tensor.unflatten(0, (before, before, 2)).movedim((0, 1), (-2, -1))
            tensor = F.pad(by_tap, [(after - before) // 2] * 4).movedim((-2, -1), (0, 1)).flatten(0, 2)
        old[name] = F.pad(tensor, [(like.shape[3] - tensor.shape[3]) // 2] * 4) if tensor.dim() == 4 else tensor


def _convert_sdep(old: State, source: Detector, model: Detector) -> None:
    """Layer 16 reads the main route and then the lateral one, SDEP's, or both."""
    name = "model.16.cv1.conv.weight"
    before, after = (each.config["sdep"] and each.config["sdep_mode"] for each in (source, model))
    if (before == "extra") != (after == "extra"):
        main_width = len(old["model.13.cv2.conv.weight"])
        main, rest = old[name][:, :main_width], old[name][:, main_width:]
        routes = [sum(rest.chunk(2, 1))] if before == "extra" else [0 * rest, rest] if before else [rest, 0 * rest]
        old[name] = torch.cat([main, *routes], 1)


def _convert_stem(old: State, source: Detector, model: Detector) -> None:
    """Between two Sobel stems: their edge filters, their fusion and their ECA."""
    before: Any = source.model[0]
    after: Any = model.model[0]
    if before.edges and after.edges and (before.edges.kind, after.edges.kind) == ("laplacian", "learnable"):
        after.edges.kernels[::2] = laplacian_kernels(model.in_channels, after.edges.kernels)
        old |= {f"model.0.edges.bn.{k}": v.repeat_interleave(2) for k, v in before.edges.bn.state_dict().items()}
        mix = before.edges.mix.weight
        old["model.0.edges.mix.weight"] = torch.stack([mix, 0 * mix], 2).flatten(1, 2)
    weight = before.fusion.conv.weight
    shared = (weight * bool(branch) for branch in (before.edges, before.texture))
    edges, texture = weight.chunk(2, 1) if before.concatenates else shared
    if after.concatenates:
        old["model.0.fusion.conv.weight"] = torch.cat([edges, texture], 1)
    elif before.concatenates:
        old["model.0.fusion.conv.weight"] = texture if after.texture else edges
    elif after.edges and after.texture:
        _zero(after.texture.bn if before.edges else after.edges.mix)
    if bool(before.eca) != bool(after.eca):  # an ECA at zero halves every channel
        _zero(after.eca)
        reader = "model.0.reduce.conv.weight" if before.reduce else "model.1.conv.weight"
        old[reader] = old[reader] * (2 if after.eca else 0.5)


def _convert_input(old: State, before: int, after: int) -> None:
    """Between numbers of input channels, so that a grey picture gives what it gave before."""
    for name, tensor in old.items():
        if re.fullmatch(r"model\.0\.(conv|texture\.conv|edges\.mix)\.weight", name):
            old[name] = (tensor.unflatten(1, (before, -1)).sum(1) / after).repeat(1, after, 1, 1)
        elif name.startswith("model.0.edges.") and not name.endswith("num_batches_tracked"):
            old[name] = torch.cat([tensor.unflatten(0, (before, -1)).mean(0)] * after)


def _grown(tensor: Tensor, like: Tensor) -> Tensor:
    """With the fresh channels of `like` after its own, which do not read them."""
    if tensor.dim() > 1 and tensor.shape[1] < like.shape[1]:
        tensor = F.pad(tensor, (0, 0, 0, 0, 0, like.shape[1] - tensor.shape[1]))
    return torch.cat([tensor, like[len(tensor) :]]) if tensor.dim() and tensor.shape[1:] == like.shape[1:] else tensor


def _measure_statistics(
    model: Detector, norms: Sequence[nn.Module], adders: Sequence[nn.Module], images: Tensor
) -> None:
    """Gives `norms` the statistics of their inputs, as training will. The `adders` among them keep their function."""

    def measure(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        if norm in adders:
            norm.weight.copy_((variance + norm.eps).sqrt())
            norm.bias.add_(mean)
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    model.eval()(images)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def transfer(
    source: Checkpoint, model: Detector, classes: Sequence[str], images: Callable[[], Tensor] | None = None
) -> float:
    """Gives the share of the model's values that come from the source. Classes are matched by name.

    Args:
        images: Gives a batch like the training ones, if the model has BatchNorms that the source has not.
    """
    trained: Any = source.model
    old, new = dict(trained.state_dict()), model.state_dict()
    for block in model.modules():
        _zero(*_BRANCH_ENDS.get(type(block), lambda _: [])(block))
    adders = _convert_units(old, trained, model)
    _convert_kernels(old, new)
    _convert_sdep(old, trained, model)
    if trained.config["stem"] and model.config["stem"]:
        _convert_stem(old, trained, model)
    if trained.in_channels != model.in_channels:
        _convert_input(old, trained.in_channels, model.in_channels)

    old_rows = {name: row for row, name in enumerate(source.classes)}
    rows = [row for row, name in enumerate(classes) if name in old_rows]
    copied = {}
    for name in old.keys() & new.keys():
        tensor, target = old[name], new[name]
        if _CLASS_ROWS.fullmatch(name):
            known = _grown(tensor[[old_rows[classes[row]] for row in rows]], target[rows])
            if known.shape[1:] == target.shape[1:]:
                target[rows], copied[name] = known, known.numel()
        elif (grown := _grown(tensor, target) if _MAY_GROW.fullmatch(name) else tensor).shape == target.shape:
            target.copy_(grown)
            copied[name] = tensor.numel()
    share = sum(copied.values()) / sum(tensor.numel() for tensor in new.values())
    if share < 0.25:
        raise ValueError(f"the weights are of a {trained.config['name']}, and fit only {share:.0%} of this model")

    norms = {name: norm for name, norm in model.named_modules() if isinstance(norm, nn.BatchNorm2d)}
    unmeasured = [norm for name, norm in norms.items() if f"{name}.running_var" not in copied or norm in adders]
    if images and unmeasured:
        _measure_statistics(model, unmeasured, adders, images())
    return share
