"""Loads weights that were trained with other code into a model that has our blocks in the place of its own."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks._torch import BatchNorm
from steelblocks.nn.conv import ConvBnAct
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.eca import ECA
from steelblocks.nn.lwga import LWGA
from steelblocks.nn.originals import ORIGINALS, Original, State, in_our_form, usual_settings
from steelblocks.nn.repconv import RepConv
from steelblocks.nn.sdep import SDEP
from steelblocks.nn.stem import SobelStem

_KINDS = (ConvBnAct, DLKA, ECA, LWGA, RepConv, SDEP, SobelStem)
_SAME_KEYS = Original("the original", nn.Module, "", {})
_PROBE_SIZE, _TOLERANCE = 12, 1e-9  # LWGANet takes only square maps with even sides


def _blocks(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost blocks, with the prefixes of their keys. A shared one comes once for each."""
    covered: tuple[str, ...] = ()
    for path, block in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(block, _KINDS) and not prefix.startswith(covered):
            covered = (prefix,)
            yield prefix, block


def _values_of(block: Any, setting: str) -> set[Any]:
    """Of one of its constructor's arguments."""
    if setting == "eps":
        return {norm.eps for norm in block.modules() if isinstance(norm, BatchNorm)}
    if setting == "dilation":
        return set(block.far.deform.dilation)
    if setting == "gate":
        return {"sigmoid" if block.project_out is None else "product"}
    if setting == "identity":
        return {block.identity is not None} if block.merged is None else set()
    return {getattr(block, setting)}


def _require(block: nn.Module, settings: Mapping[str, Any], remark: str = "") -> None:
    if wrong := [f"{name}={value!r}" for name, value in settings.items() if _values_of(block, name) - {value}]:
        raise ValueError(f"build it with {', '.join(wrong)}{remark}")


def _require_usual(block: nn.Module, usual: Mapping[str, Any], told: Mapping[str, Any]) -> None:
    settings = {name: value if told[name] is None else told[name] for name, value in usual.items()}
    advice = "pass the original module and not its state dict, or tell load_original"
    if unknown := [name for name, value in settings.items() if value is None]:
        raise ValueError(f"no key shows the original's {unknown[0]}, which varies: {advice} with {unknown[0]}=")
    _require(block, settings, f". If the original was set otherwise, {advice} by the same keywords")


def _require_fit(block: nn.Module, original: Original, state: State) -> None:
    """Each tensor has a place of its shape, and each place a tensor."""
    places = block.state_dict()
    if extra := [key for key in state if original.renamed(key) not in places]:
        raise ValueError(f"it has no place for {', '.join(extra)}")
    given = set(map(original.renamed, state))
    if missing := [key for key in places if key not in given and not key.endswith("num_batches_tracked")]:
        raise ValueError(f"the original has nothing for {', '.join(missing)}")
    for key, tensor in state.items():
        if tensor.shape != (shape := places[original.renamed(key)].shape):
            raise ValueError(f"it needs the shape {tuple(shape)} for {key}, which has {tuple(tensor.shape)}")


def _require_same_layers(block: nn.Module, original: Original, theirs: nn.Module) -> None:
    ours = dict(block.named_modules())
    for path, layer in theirs.named_modules():
        for setting in ("eps", "stride", "dilation", "padding_mode"):
            own, other = (getattr(x, setting, None) for x in (ours.get(original.renamed(path)), layer))
            if path and own is not None and other is not None and own != other:
                raise ValueError(f"the original's {path} has {setting}={other!r}, and the block's has {own!r}")


@torch.no_grad()
def _require_same_output(block: Any, original: Original, theirs: nn.Module) -> None:
    """In fp64, where any difference is one of formula. `block` is a copy that holds the weights."""
    widths = [getattr(layer, name, 0) for layer in block.modules() for name in ("channels", "in_channels")]
    shape = 1, 16 if isinstance(block, ECA) else next(filter(None, widths)), _PROBE_SIZE, _PROBE_SIZE
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    theirs = copy.deepcopy(theirs).to("cpu", torch.float64)
    theirs.eval()
    try:
        expected = getattr(theirs, original.method, theirs.forward)(x.clone())
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"the original fails on an input of shape {shape}: {error}") from error
    actual = block.forward(x)
    if actual.shape != expected.shape or not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        kinds = {type(layer) for layer in theirs.modules()}
        names = sorted(kind.__name__ for kind in kinds if kind.__module__.endswith(("activation", "activations")))
        own = f"; the block has activation={block.activation!r}" if hasattr(block, "activation") else ""
        raise ValueError(f"their outputs differ. The original's activation modules: {', '.join(names) or 'none'}{own}")


def _converted(block: Any, state: State, prefix: str, source: Any, told: Mapping[str, Any]) -> State:
    """One block's part of the state dict, under our names."""
    original = next((form for form in ORIGINALS if isinstance(block, form.kind) and form.mark in state), _SAME_KEYS)
    try:
        state = state if original is _SAME_KEYS else in_our_form(original, state)
        ours = {original.renamed(key): tensor for key, tensor in state.items()}
        _require(block, original.structure)
        trial = copy.deepcopy(block).to_empty(device="cpu").double().eval()
        if isinstance(trial, RepConv) and "merged.weight" in ours:
            trial.reparameterize()
        elif isinstance(trial, RepConv) and "dense.conv.weight" in ours:
            if trial.merged is not None:
                raise ValueError("it has been merged, and the original has not")
            _require(trial, {"identity": "identity.weight" in ours})
        _require_fit(trial, original, state)
        if isinstance(source, nn.Module):
            theirs = source.get_submodule(prefix.removesuffix("."))
            trial.load_state_dict(ours)
            _require_same_layers(trial, original, theirs)
            _require_same_output(trial, original, theirs)
        else:
            _require_usual(block, usual_settings(original, block, prefix), told)
    except ValueError as error:
        place = f" at {prefix[:-1]!r}" if prefix else ""
        raise ValueError(f"the {type(block).__name__}{place} would not equal {original.name}: {error}") from error
    return ours


def load_original(
    model: nn.Module,
    original: nn.Module | Mapping[str, Tensor],
    strict: bool = True,
    assign: bool = False,
    *,
    eps: float | None = None,
    activation: str | None = None,
    dilation: int | None = None,
) -> Any:
    """As `model.load_state_dict`, for weights of D-LKA, LWGANet, RepVGG, timm's RepVggBlock or Ultralytics' RepConv.

    Raises ValueError, before anything is loaded, if a block would not compute what its original did.

    Args:
        model: One of our blocks, or a model in which they have taken the places of such originals.
        original: The block or model as it was, or its state dict. Each block is run beside a module's. A state dict
            shows no settings, so it is taken to have its authors'.
        strict: If False, keys outside the replaced blocks may be missing or left over, and are returned.
        eps, activation, dilation: Those of a state dict's original blocks, where they are not their authors'.
    """
    state = original.state_dict() if isinstance(original, nn.Module) else original
    if not isinstance(state, Mapping) or any(isinstance(value, Mapping | nn.Module) for value in state.values()):
        found = (
            f"a checkpoint with {', '.join(map(repr, state))}" if isinstance(state, Mapping) else type(state).__name__
        )
        raise TypeError(f"original must be a module or its state dict, got {found}")
    told = {"eps": eps, "activation": activation, "dilation": dilation}
    if isinstance(original, nn.Module) and any(value is not None for value in told.values()):
        raise TypeError("eps, activation and dilation describe a state dict; a module's own are read from it")
    result = copy.copy(state) if isinstance(state, dict) else dict(state)  # with the layers' versions, if it has them
    for prefix, block in _blocks(model):
        if own := {key.removeprefix(prefix): result.pop(key) for key in list(result) if key.startswith(prefix)}:
            result |= {prefix + key: x for key, x in _converted(block, own, prefix, original, told).items()}
    return model.load_state_dict(result, strict, assign)
