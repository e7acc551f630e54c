"""Our blocks in Ultralytics' model YAML files. Call `register()` before building a model from one.

Ultralytics cannot tell a block that it does not know how many channels come in, nor learn how many go out. So its
parser is given the table with a stock layer of the right output width in each of our rows, and our blocks then take
those layers' places.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.nn import tasks
from ultralytics.utils import LOGGER

from steelblocks import DLKA, ECA, LWGA, SDEP, RepConv, SobelStem
from steelblocks.nn.repconv import merge_repconvs

EXAMPLE = Path(__file__).with_name("steel.yaml")

_KEEP_WIDTH = (DLKA, LWGA, ECA, SDEP)
_SET_WIDTH = (RepConv, SobelStem)  # their first argument in a row is the nominal output width
_BLOCKS = {block.__name__: block for block in (*_KEEP_WIDTH, *_SET_WIDTH)}
_PREFIX = "steelblocks."


def _block(name: str) -> Any:
    """The block that a row names, or None. A bare name that Ultralytics has too, as RepConv, stays Ultralytics'."""
    if not name.startswith(_PREFIX):
        return None if hasattr(tasks, name) else _BLOCKS.get(name)
    if name.removeprefix(_PREFIX) not in _BLOCKS:
        raise ValueError(f"a model YAML cannot name {name}; the blocks are {', '.join(_BLOCKS)}")
    return _BLOCKS[name.removeprefix(_PREFIX)]


def _stand_in(index: int, row: list[Any]) -> list[Any]:
    source, repeats, name, arguments = row
    if not isinstance(source, int):
        raise ValueError(f"layer {index}: {name} reads one layer, got {source}")
    if _block(name) in _KEEP_WIDTH:
        return [source, repeats, "nn.Identity", []]
    if not arguments or not isinstance(arguments[0], int):
        raise ValueError(f"layer {index}: the first argument of {name} must be its output width, got {arguments}")
    return [source, repeats, "Conv", arguments[:1]]


def _build(index: int, row: list[Any], stand_in: Any, width: int) -> nn.Module:
    """Our layer for a row whose input has `width` channels, with the repeats and output width of its stand-in."""
    _, _, name, arguments = row
    block, units = _block(name), []
    *positional, keywords = arguments if arguments and isinstance(arguments[-1], dict) else [*arguments, {}]
    repeats: Any = stand_in if isinstance(stand_in, nn.Sequential) else [stand_in]
    try:
        for unit in repeats:
            if block in _KEEP_WIDTH:
                units.append(block(width, *positional, **keywords))
            else:
                units.append(block(width, unit.conv.out_channels, *positional[1:], **keywords))
                width = unit.conv.out_channels
    except (TypeError, ValueError) as error:
        raise ValueError(f"layer {index}: {name} with {arguments}, after the input width {width}: {error}") from error
    layer: Any = units[0] if len(units) == 1 else nn.Sequential(*units)
    layer.i, layer.f, layer.type = stand_in.i, stand_in.f, _PREFIX + block.__name__
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    return layer


def _with_blocks(parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def parse_model(d: dict[str, Any], ch: int, verbose: bool = True) -> tuple[nn.Sequential, list[int]]:
        rows = d["backbone"] + d["head"]
        ours = [index for index, row in enumerate(rows) if _block(row[2])]
        if not ours:
            return parse(d, ch, verbose)
        table = [_stand_in(index, row) if index in ours else row for index, row in enumerate(rows)]
        # The parser sizes a BatchNorm to its input, so one after the last row reveals a layer's width.
        probes: list[Any] = [[rows[index][0] % index, 1, "nn.BatchNorm2d", []] for index in ours if index > 0]
        parsed, saved = parse(d | {"backbone": table, "head": probes}, ch, False)
        layers, measured = list(parsed)[: len(rows)], iter(list(parsed)[len(rows) :])
        for source, *_ in probes:
            saved.remove(source)
        for index in ours:
            layers[index] = _build(index, rows[index], layers[index], next(measured).num_features if index else ch)
        if verbose:
            for layer, row in zip(layers, rows, strict=True):
                LOGGER.info(f"{layer.i:3d}  from {layer.f!s:<14}{layer.np:>11,} parameters  {row[2]} {row[3]}")
        return nn.Sequential(*layers), saved

    return parse_model


def _with_merging(fuse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fuse)
    def fuse_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        merge_repconvs(model)
        return fuse(model, *args, **kwargs)

    return fuse_model


def _module_classes() -> list[Any]:
    """All that the blocks are made of, for Ultralytics' restricted loading of checkpoints."""
    members = [(name, vars(module)) for name, module in list(sys.modules.items()) if name.startswith("steelblocks.nn.")]
    classes = [(name, value) for name, values in members for value in values.values() if isinstance(value, type)]
    return [value for name, value in classes if value.__module__ == name and issubclass(value, nn.Module)]


@functools.cache
def register() -> None:
    """Lets a model YAML name DLKA, LWGA, ECA, SDEP, SobelStem and steelblocks.RepConv, and has `fuse()` merge RepConv.

    A row leaves out the input width, as Ultralytics' own rows do, and may end with a mapping of keyword arguments.
    Models without our blocks are built as before. Further calls do nothing.
    """
    tasks.parse_model = _with_blocks(tasks.parse_model)
    tasks.BaseModel.fuse = _with_merging(tasks.BaseModel.fuse)  # type: ignore[method-assign]
    torch.serialization.add_safe_globals(_module_classes())
