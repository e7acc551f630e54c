"""Our blocks in Ultralytics' model YAML files. Call `register()` before building a model from one."""

import ast
import functools
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.nn import tasks
from ultralytics.utils import LOGGER, torch_utils

from steelblocks import use_backend
from steelblocks.integrations.ultralytics_rows import KINDS, Kind, Row
from steelblocks.nn.block import Start
from steelblocks.nn.repconv import merge_repconvs

MODELS = Path(__file__).parent  # which holds yolo11-llr.yaml and yolo11-efas.yaml
EXAMPLE = MODELS / "steel.yaml"

_PREFIX = "steelblocks."


def _kind(name: str) -> Kind | None:
    """What a row names, if it is ours. A bare name that Ultralytics has too, as RepConv, stays Ultralytics'."""
    if not name.startswith(_PREFIX):
        return None if hasattr(tasks, name) else KINDS.get(name)
    if name.removeprefix(_PREFIX) not in KINDS:
        raise ValueError(f"a model YAML cannot name {name}; the blocks are {', '.join(KINDS)}")
    return KINDS[name.removeprefix(_PREFIX)]


def _literal(value: Any, classes: int | None) -> Any:
    """An argument as Ultralytics reads it. To YAML, `None`, `(3, 5)` and `1e-5` are strings."""
    if isinstance(value, dict):
        return {name: _literal(item, classes) for name, item in value.items()}
    try:
        return classes if value == "nc" else ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value


def _stand_in(index: int, row: Row, kind: Kind) -> list[Any]:
    try:
        return list(kind.stand_in(row))
    except ValueError as error:
        raise ValueError(f"layer {index}: {error}") from None


def _build(index: int, row: Row, kind: Kind, stand_in: Any, width: int) -> nn.Module:
    """Our layer for a row whose input has `width` channels, with the repeats and output width of its stand-in."""
    arguments, units = row.arguments, []
    *positional, keywords = arguments if arguments and isinstance(arguments[-1], dict) else [*arguments, {}]
    repeats: Any = stand_in if isinstance(stand_in, nn.Sequential) else [stand_in]
    try:
        for stock in repeats:
            units.append(kind.build(stock, width, *positional, **keywords))
            width = stock.conv.out_channels if hasattr(stock, "conv") else width
    except (TypeError, ValueError) as error:
        message = f"layer {index}: {row.name} with {arguments}, after the input width {width}: {error}"
        raise ValueError(message) from error
    layer: Any = units[0] if len(units) == 1 else nn.Sequential(*units)
    layer.i, layer.f, layer.type = index, row.source, _PREFIX + row.name.removeprefix(_PREFIX)
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    return layer


def _with_blocks(parse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(parse)
    def parse_model(d: dict[str, Any], ch: int, verbose: bool = True) -> tuple[nn.Sequential, list[int]]:
        rows = [Row(*row) for row in d["backbone"] + d["head"]]
        ours = {index: kind for index, row in enumerate(rows) if (kind := _kind(row.name))}
        if not ours:
            return parse(d, ch, verbose)
        table = [list(row) for row in rows]
        for index, kind in ours.items():
            rows[index] = rows[index]._replace(arguments=[_literal(x, d.get("nc")) for x in rows[index].arguments])
            table[index] = _stand_in(index, rows[index], kind)
        # The parser sizes a BatchNorm to its input, so one after the last row reveals a layer's width.
        sources = {index: rows[index].source for index in ours if index > 0}
        probed = [(source if isinstance(source, int) else source[-1]) % index for index, source in sources.items()]
        parsed, saved = parse(
            d | {"backbone": table, "head": [[x, 1, "nn.BatchNorm2d", []] for x in probed]}, ch, False
        )
        layers, measured = list(parsed)[: len(rows)], iter(list(parsed)[len(rows) :])
        for source in probed:
            saved.remove(source)
        for index, kind in ours.items():
            layers[index] = _build(
                index, rows[index], kind, layers[index], next(measured).num_features if index else ch
            )
        if verbose:
            for layer, row in zip(layers, rows, strict=True):
                LOGGER.info(f"{layer.i:3d}  from {layer.f!s:<14}{layer.np:>11,} parameters  {row.name} {row.arguments}")
        return nn.Sequential(*layers), saved

    return parse_model


def _count_flops(count_theirs: Callable[..., float], model: Any, imgsz: Any) -> float:
    """In billions, by Ultralytics' own counter, which sees only torch's layers and products: so without our kernels.

    Ultralytics would take the image's channels from the first parameter, and scale up the count for a strip of it.
    """
    model = torch_utils.unwrap_model(model)
    if not any(type(module).__module__.startswith(_PREFIX) for module in model.modules()) or not hasattr(model, "yaml"):
        with use_backend("reference"):
            return count_theirs(model, imgsz)
    sides = imgsz if isinstance(imgsz, list | tuple) else (imgsz, imgsz)
    try:
        import thop

        image = next(model.parameters()).new_zeros(1, model.yaml.get("channels", 3), *sides)
        with use_backend("reference"):
            return 2e-9 * thop.profile(model, inputs=[image], verbose=False)[0]
    except (ImportError, RuntimeError):  # as Ultralytics does, for a size that the model cannot take
        return 0.0


def _replace_flop_count() -> None:
    """The function object stays and gets a new body, since programs import it by name before they call `register`."""

    def get_flops(model: Any, imgsz: Any = 640, *, count: Any) -> float:
        return count(model, imgsz)

    function = torch_utils.get_flops
    theirs = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    function.__code__, function.__kwdefaults__ = get_flops.__code__, {"count": functools.partial(_count_flops, theirs)}


def _with_merging(fuse: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fuse)
    def fuse_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        merge_repconvs(model)
        return fuse(model, *args, **kwargs)

    return fuse_model


def _module_classes() -> list[Any]:
    """All that the blocks are made of, for Ultralytics' restricted loading of checkpoints."""
    homes = ("steelblocks.nn.", "steelblocks.models.blocks", "steelblocks.integrations.ultralytics_rows")
    members = [(name, vars(module)) for name, module in list(sys.modules.items()) if name.startswith(homes)]
    classes = [(name, value) for name, values in members for value in values.values() if isinstance(value, type)]
    return [value for name, value in classes if value.__module__ == name and issubclass(value, nn.Module)]


@functools.cache
def register() -> None:
    """Lets a model YAML name our blocks, has `fuse()` merge RepConv, and has the summary count the blocks' FLOPs.

    A row leaves out the input width, as Ultralytics' own rows do, and may end with a mapping of keyword arguments.
    Models without our blocks are built as before. Further calls do nothing.
    """
    tasks.parse_model = _with_blocks(tasks.parse_model)
    tasks.BaseModel.fuse = _with_merging(tasks.BaseModel.fuse)  # type: ignore[method-assign]
    _replace_flop_count()
    torch.serialization.add_safe_globals([*_module_classes(), Start])
