"""Finds what INT8 needs to know of a model: the range of each map, and what 8 bits would cost each layer.

The result maps a node's label to its range, and a layer's label with `ERROR` after it to the relative error that its
output would have. `Checkpoint` stores it as it is.
"""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks.inference import layers
from steelblocks.inference.routes import Routes, by_channel, channels_of, is_fp32_map, routes_of
from steelblocks.ops.folding import Filters
from steelblocks.ops.quantise import by_weight, encoding_for, quantised, rounded

Ranges = Mapping[str, Tensor]
ERROR = ":error"


def range_of(node: Node, routes: Routes, ranges: Ranges) -> Tensor | None:
    """None if calibration did not see this map."""
    if node in routes:
        return by_channel(routes[node], lambda source: range_of(source, routes, ranges))
    found = ranges.get(node.meta.get("label", ""))
    return found.float() if found is not None and found.shape == (2, channels_of(node)) else None


class Calibration:
    """Watches a model's graphs run in fp32: first for the ranges, and then with `is_measuring` for the errors."""

    def __init__(self) -> None:
        self.ranges: dict[str, Tensor] = {}
        self.is_measuring, self.observations = False, 0
        self._squares: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def watch(self, graph: Graph) -> Any:
        """A function to call with each node, its keyword arguments and its value."""
        routes = routes_of(graph)
        convolutions = graph.find_nodes(op="call_function", target=layers.convolve)
        read = {*convolutions, *(x for node in convolutions for x in node.all_input_nodes)}
        read.update(run.node for runs in routes.values() for run in runs)
        maps = {node for node in read - routes.keys() if "label" in node.meta and is_fp32_map(node)}

        def observe(node: Node, named: Mapping[str, Any], value: Any) -> None:
            if node not in maps:
                return
            self.observations += 1
            if not self.is_measuring:
                self._widen(node.meta["label"], torch.stack([value.amin((0, 2, 3)), value.amax((0, 2, 3))]))
            elif node.target is layers.convolve:
                input: Any = node.kwargs["input"]
                if (extremes := range_of(input, routes, self.ranges)) is not None:
                    self._measure(node.meta["label"], encoding_for(extremes), **named)

        return observe

    def _widen(self, label: str, seen: Tensor) -> None:
        known = self.ranges.get(label, seen)
        if known.shape == seen.shape:
            self.ranges[label] = torch.stack([known[0].minimum(seen[0]), known[1].maximum(seen[1])])

    def _measure(self, label: str, encoding: Tensor, input: Tensor, filters: Filters, **layer: Any) -> None:
        codes, scale = quantised(filters, encoding)
        weight = codes.weight * scale[:, None, None, None] / by_weight(encoding[0], codes.weight)
        exact = layers.convolve(input, filters, layer["geometry"], layer.get("activation", "none"))
        coarse = rounded(input, encoding), filters._replace(weight=weight)
        error = layers.convolve(*coarse, layer["geometry"], layer.get("activation", "none")) - exact
        self._squares[label] += torch.stack([error.square().sum(), exact.square().sum()])

    def result(self) -> dict[str, Tensor]:
        errors = {
            label + ERROR: (error / size.clamp(min=1e-30)).sqrt() for label, (error, size) in self._squares.items()
        }
        for label, extremes in self.ranges.items():
            if not extremes.isfinite().all():
                raise ValueError(f"{label} is not finite on the calibration data")
        return {label: values.float().clone() for label, values in (self.ranges | errors).items()}
