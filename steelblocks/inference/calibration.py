"""Finds what INT8 needs to know of a model: the range of each map, and what 8 bits would cost each layer.

The result maps a node's label to its range. A layer's label with `ERROR` after it maps to the relative error that its
output would have, and with `SUMS` to the range before its activation, which other runtimes put in 8 bits too.
"""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks.inference import layers
from steelblocks.inference.routes import Routes, by_channel, channels_of, is_fp32_map, routes_of
from steelblocks.ops.folding import Filters
from steelblocks.ops.quantise import by_weight, encoding_for, quantised, rounded

Ranges = Mapping[str, Tensor]
ERROR, SUMS = ":error", ":sums"


class Layer(NamedTuple):
    """A convolution with all folded into it, and what calibration found."""

    weight: Tensor
    activation: str
    input_range: Tensor
    sums_range: Tensor
    error: float


def range_of(node: Node, routes: Routes, ranges: Ranges) -> Tensor | None:
    """None if calibration did not see this map."""
    if node in routes:
        return by_channel(routes[node], lambda source: range_of(source, routes, ranges))
    found = ranges.get(node.meta.get("label", ""))
    return found.float() if found is not None and found.shape == (2, channels_of(node)) else None


class Calibration:
    """Watches a model's graphs run in fp32: first for the ranges, and then with `is_measuring` for the errors.

    Args:
        known: An earlier result. It then measures nothing, and lists in `layers` those that the result covers.
    """

    def __init__(self, known: Ranges | None = None) -> None:
        self.ranges: dict[str, Tensor] = {}
        self.known, self.layers = known, list[Layer]()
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
            label, is_layer = node.meta["label"], node.target is layers.convolve
            input: Any = node.kwargs.get("input")
            if self.known is not None:
                extremes = range_of(input, routes, self.known) if is_layer else None
                sums, error = self.known.get(label + SUMS), self.known.get(label + ERROR)
                if extremes is not None and sums is not None and error is not None:
                    weight, activation = named["filters"].weight, named.get("activation", "none")
                    self.layers.append(Layer(weight, activation, extremes, sums, float(error)))
            elif not self.is_measuring:
                self._widen(label, value)
                if is_layer:
                    self._widen(label + SUMS, layers.convolve(named["input"], named["filters"], named["geometry"]))
            elif is_layer and (extremes := range_of(input, routes, self.ranges)) is not None:
                self._measure(label, encoding_for(extremes), **named)

        return observe

    def _widen(self, label: str, x: Tensor) -> None:
        seen = torch.stack([x.amin((0, 2, 3)), x.amax((0, 2, 3))])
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
