"""The operators that only pick or move a map's values, and so can work on it in any format."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks.inference import joins
from steelblocks.inference.canonical import call_operation
from steelblocks.inference.graph import arguments_of, aten, constants_of, is_pure, packet_of, value_of
from steelblocks.ops.reformat import to_channels_last

_ALIGNMENT = 4  # of a run of channels, so that it is whole words in 8 bits


class Run(NamedTuple):
    """Some of a map's channels."""

    node: Node
    start: int
    stop: int


Routes = dict[Node, list[Run]]


def is_fp32_map(node: Node) -> bool:
    value = node.meta.get("value")
    return value is not None and len(value.shape) == 4 and value.dtype == torch.float32 and value.shape.numel() > 0


def channels_of(node: Node) -> int:
    return value_of(node).shape[1]


def _whole(node: Node) -> Run:
    return Run(node, 0, channels_of(node))


def _piece(node: Any) -> list[Run] | None:
    source, index = node.args
    if source.target is call_operation and source.args[0] == "pool_pyramid":
        return [_whole(source.args[1][0])] * 4
    if packet_of(source) not in (aten.split, aten.split_with_sizes) or not is_pure(source):
        return None
    named = arguments_of(source)
    start = sum(named["split_sizes"][:index]) if "split_sizes" in named else index * named["split_size"]
    return [Run(named["self"], start, start + channels_of(node))] if named["dim"] % 4 == 1 else None


def _runs_of(node: Any) -> list[Run] | None:
    packet = packet_of(node)
    if node.target is operator.getitem:
        return _piece(node)
    if joins.is_join(node):
        return list(map(_whole, node.args[0]))
    if packet is aten.slice and (named := arguments_of(node))["dim"] % 4 == 1 and named["step"] == 1:
        start, stop, _ = slice(named["start"], named["end"]).indices(channels_of(node.args[0]))
        return [Run(node.args[0], start, stop)]
    is_pool = packet is aten.max_pool2d and set(arguments_of(node)["dilation"]) == {1}
    return [_whole(node.args[0])] if is_pool or packet in (aten.upsample_nearest2d, to_channels_last) else None


def routes_of(graph: Graph) -> Routes:
    """For each such operator, where its channels come from."""
    constants, routes = constants_of(graph), {}
    for node in graph.nodes:
        if is_pure(node) and node not in constants and is_fp32_map(node) and (runs := _runs_of(node)):
            sizes = (size for run in runs for size in (run.start, run.stop, channels_of(run.node)))
            if not any(size % _ALIGNMENT for size in sizes) and all(is_pure(run.node) for run in runs):
                routes[node] = runs
    return routes


def by_channel(runs: list[Run], table_of: Callable[[Node], Tensor | None]) -> Tensor | None:
    """A table with a column for each channel of the runs, from their maps' tables. None if one has none."""
    tables = [table_of(run.node) for run in runs]
    columns = [table[:, run.start : run.stop] for table, run in zip(tables, runs, strict=True) if table is not None]
    return torch.cat(columns, 1) if len(columns) == len(runs) else None
