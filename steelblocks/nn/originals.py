"""How other code names and stores the weights of our blocks, and the settings that it uses."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steelblocks.nn.dlka import DLKA
from steelblocks.nn.lwga import LWGA
from steelblocks.nn.repconv import RepConv

State = dict[str, Tensor]


class Original(NamedTuple):
    """One form of someone else's block."""

    name: str
    kind: type[nn.Module]  # ours
    mark: str  # a key that no other form of this kind has
    layers: Mapping[str, str]  # our path for each of theirs
    structure: Mapping[str, Any] = {}  # our arguments that the keys imply
    usual: Mapping[str, Any] = {}  # those that no key shows, as the authors set them; None where that varies
    method: str = "forward"

    def renamed(self, path: str) -> str:
        """Our path for a key or a layer, which is theirs if we know no other."""
        for theirs, ours in self.layers.items():
            if path == theirs or path.startswith(f"{theirs}."):
                return ours + path.removeprefix(theirs)
        return path


def _within(theirs: str, ours: str, layers: Mapping[str, str]) -> dict[str, str]:
    return {f"{theirs}.{old}": f"{ours}.{new}" for old, new in layers.items()}


def _lwganet(mode: str, unit: str, layers: Mapping[str, str], norm: str) -> Original:
    mlp = {"0": "expand", "1": "norm", "3": "reduce"}
    paths = _within("PA.p_conv", "point", mlp) | _within("LA.conv", "local", {"0": "conv", "1": "norm"})
    paths |= _within(unit, "context.unit", layers) | _within("mlp", "mix", mlp)
    paths |= {"MRA.norm": "strips.norm", norm: "context.norm", "norm1": "mix.out_norm"}
    mark, usual = f"{unit}.{next(iter(layers))}.weight", {"activation": "gelu", "eps": 1e-5}
    return Original("LWGANet's block", LWGA, mark, paths, {"mode": mode}, usual)


def _branched(name: str, dense: str, point: str, identity: str, **usual: Any) -> Original:
    paths = {dense: "dense", point: "point", identity: "identity"}
    return Original(name, RepConv, f"{point}.conv.weight", paths, usual=usual)


def _merged(name: str, conv: str, activation: str, method: str = "forward") -> Original:
    return Original(name, RepConv, f"{conv}.bias", {conv: "merged"}, usual={"activation": activation}, method=method)


_STAGE = {"offset_net": "offset", "deform_conv": "deform"}
_DLKA = {"proj_1": "project_in", "spatial_gating_unit.conv1": "mix", "proj_2": "project_out"}
_DLKA |= _within("spatial_gating_unit.conv0", "near", _STAGE)
_DLKA |= _within("spatial_gating_unit.conv_spatial", "far", _STAGE)
_ATTENTION = {"qkv": "project_in", "proj": "project_out"}
_SELECTIVE = {
    "proj_1": "project_in",
    "conv0": "near",
    "conv_spatial": "far",
    "conv1": "reduce_near",
    "conv2": "reduce_far",
    "conv_squeeze": "select",
    "conv": "expand",
    "proj_2": "project_out",
}
ORIGINALS = (
    Original("D-LKA", DLKA, "proj_1.weight", _DLKA, {"gate": "product"}, {"dilation": 3}),
    _lwganet("conv", "GA12", _SELECTIVE, "norm"),
    _lwganet("pooled", "GA3.attn", _ATTENTION, "GA3.norm"),
    _lwganet("full", "GA4", _ATTENTION, "norm"),
    _branched("RepVGG's block", "rbr_dense", "rbr_1x1", "rbr_identity", activation="relu", eps=1e-5),
    _branched("timm's RepVggBlock", "conv_kxk", "conv_1x1", "identity", activation="relu", eps=1e-5),
    _branched("Ultralytics' RepConv", "conv1", "conv2", "bn", activation="silu", eps=None),
    _merged("RepVGG's block", "rbr_reparam", "relu"),
    _merged("timm's RepVggBlock", "reparam_conv", "relu"),
    _merged("Ultralytics' RepConv", "conv", "silu", "forward_fuse"),
)

_STRIPS = {"MRA.H_att1.weight": False, "MRA.V_att1.weight": True, "MRA.H_att2.weight": False, "MRA.V_att2.weight": True}
_BLUR = "MRA.max_m2.filt"


def usual_settings(original: Original, block: nn.Module, prefix: str) -> dict[str, Any]:
    """`original.usual`, for a block at this place in a model."""
    usual = dict(original.usual)
    if "eps" in usual and re.search(r"(^|\.)model\.\d+\.", prefix):  # Ultralytics sets that of every BatchNorm
        usual["eps"] = 1e-3
    if isinstance(block, LWGA) and block.channels % 96 == 0:  # the widths of LWGANet-L2, which has ReLU
        usual["activation"] = None
    return usual


def _in_lwga_form(state: State) -> State:
    """The strips stacked, each with its long side first; linear maps as 1×1 filters; and no copy of the fixed blur."""
    state, strips = {key: x[:, :, None, None] if x.dim() == 2 else x for key, x in state.items()}, []
    if (blur := state.pop(_BLUR, None)) is not None:
        taps = blur.new_tensor([1, 3, 3, 1]) / 8
        if blur.shape[2:] != (4, 4) or not (blur == taps.outer(taps)).all():
            raise ValueError(f"{_BLUR} is not LWGA's fixed blur, (1, 3, 3, 1)/8 along both axes")
    for key, is_transposed in _STRIPS.items():
        shape = (1, 3, 11) if is_transposed else (1, 11, 3)
        if (strip := state.pop(key, None)) is None or strip.shape[1:] != shape:
            found = "none" if strip is None else tuple(strip.shape[1:])
            raise ValueError(f"LWGA's strips are 11 long, so {key} must have filters of shape {shape}, got {found}")
        strips.append((strip.mT if is_transposed else strip).flatten(1))
    return state | {"strips.weight": torch.stack(strips, 1)}


def in_our_form(original: Original, state: State) -> State:
    """One block's tensors in our shapes. Those that need no more than a new name still have the old one."""
    return _in_lwga_form(state) if original.kind is LWGA else state
