"""Turns the many ways of writing a layer, torch's and ours, into those of `layers`. Strides stop mattering."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks.inference import layers
from steelblocks.inference.graph import (
    add_before,
    arguments_of,
    aten,
    become,
    bypass,
    constants_of,
    is_pure,
    packet_of,
    value_of,
)
from steelblocks.inference.layers import Geometry
from steelblocks.ops.norm_act import branches_of
from steelblocks.ops.operation import OPERATIONS
from steelblocks.ops.reformat import to_channels_last

_ACTIVATIONS = {
    aten.relu: "relu",
    aten.relu6: "relu6",
    aten.silu: "silu",
    aten.sigmoid: "sigmoid",
    aten.hardswish: "hardswish",
}
_CLAMPS = {(0, 6): "relu6", (0, None): "relu"}
_GATES = {"sigmoid": "silu", "hardsigmoid": "hardswish"}  # x times this of x


def call_operation(name: str, tensors: Sequence[Tensor | None], options: dict[str, Any]) -> Sequence[Tensor]:
    """One of ours. It chooses its back end again, since its tensors' strides may have changed."""
    return OPERATIONS[getattr(torch.ops.steelblocks, name).default](*tensors, **options)


def _pair(values: Sequence[int]) -> tuple[int, ...]:
    return tuple(values) * (2 // len(values))


def _source(node: Any) -> Any:
    """A layer takes its input in any memory format."""
    return node.args[0] if packet_of(node) is to_channels_last and is_pure(node) else node


class _Rules:
    def __init__(self, graph: Graph) -> None:
        self.constants = constants_of(graph)

    def _are_constant(self, *nodes: Node | None) -> bool:
        return all(node is None or node in self.constants for node in nodes)

    def _convolution(
        self, node: Node, input: Node, weight: Node, bias: Node | None, window: Sequence[int], groups: int, **rest: Any
    ) -> None:
        shape = value_of(input).shape
        if len(shape) == 4 and shape.numel() and value_of(node).dtype.is_floating_point:
            stride, padding, dilation = (tuple(window[first : first + 2]) for first in (0, 2, 4))
            geometry = Geometry(tuple(value_of(weight).shape[2:]), stride, padding, dilation, groups)
            filters = add_before(node, layers.filters_of, weight, bias)
            become(node, layers.convolve, input=_source(input), filters=filters, geometry=geometry, **rest)

    def convolution(self, node: Node) -> None:
        named = arguments_of(node)
        input, weight, bias, padding = named["input"], named["weight"], named["bias"], named["padding"]
        if named.get("transposed") or len(value_of(weight).shape) != 4 or not self._are_constant(weight, bias):
            return
        dilation = _pair(named["dilation"])
        if isinstance(padding, str):
            reach = [
                d * (k - 1) * (padding == "same") for d, k in zip(dilation, value_of(weight).shape[2:], strict=True)
            ]
            if reach[0] % 2 or reach[1] % 2:
                return
            padding = [side // 2 for side in reach]
        window = *_pair(named["stride"]), *_pair(padding), *dilation
        self._convolution(node, input, weight, bias, window, named["groups"])

    def linear(self, node: Node) -> None:
        named, value = arguments_of(node), value_of(node)
        input, weight, bias = named["input"], named["weight"], named["bias"]
        is_matrix = len(value_of(weight).shape) == 2 and value_of(weight).shape.numel() and value.shape.numel()
        is_per_channel = bias is None or value_of(bias).shape == value.shape[-1:]
        if is_matrix and is_per_channel and value.dtype.is_floating_point and self._are_constant(weight, bias):
            become(node, layers.linear, input=input, filters=add_before(node, layers.filters_of, weight, bias))

    def _normalise(self, before: Node, input: Node, *terms: Any) -> dict[str, Any]:
        return {"input": _source(input), "terms": add_before(before, layers.terms_of, *terms)}

    def batch_norm(self, node: Node) -> None:
        named = arguments_of(node)
        terms = [named[name] for name in ("weight", "bias", "running_mean", "running_var")]
        if len(value_of(node).shape) == 4 and not named["training"] and self._are_constant(*terms):
            become(node, layers.normalise, **self._normalise(node, named["input"], *terms, named["eps"]))

    def _norm_act(self, node: Node, tensors: Sequence[Any], eps: Sequence[float], activation: str) -> None:
        branches: Sequence[Any] = branches_of(tensors)
        if not all(branch.mean is not None and self._are_constant(*branch[1:]) for branch in branches):
            return
        total, *others = [
            add_before(node, layers.normalise, like=node, **self._normalise(node, *branch, value))
            for branch, value in zip(branches, eps, strict=True)
        ]
        for other in others:
            total = add_before(node, aten.add.Tensor, total, other, like=node)
        if activation != "none":
            total = add_before(node, layers.activate, total, activation, like=node)
        if tensors[-1] is not None:
            total = add_before(node, aten.add.Tensor, total, _source(tensors[-1]), like=node)
        bypass(node, total)

    def operation(self, node: Any) -> None:
        name, tensors, options = OPERATIONS[node.target].name, node.args[0], dict(node.kwargs)
        become(node, call_operation, name, tensors, options)
        if len(node.users) != 1 or (result := next(iter(node.users))).args[1] != 0:
            return
        if name == "conv" and self._are_constant(*tensors[1:3]):
            input, weight, bias, skip = tensors
            self._convolution(result, input, weight, bias, skip=_source(skip), **options)
        elif name == "norm_act":
            self._norm_act(result, tensors, **options)
        elif name == "reformat":
            self._reformat(result, tensors[0])

    def _reformat(self, node: Node, source: Node) -> None:
        """A map stays channels-last. Any other tensor is copied only where the model's own copy changed its layout."""
        old, new = value_of(source), value_of(node)
        is_map = len(new.shape) == 4
        if old.stride != new.stride and is_map and new.stride[1] == 1:
            become(node, to_channels_last, source)
        elif old.stride == new.stride or (is_map and old.stride[1] == 1) or new.stride[-1] != 1:
            bypass(node, source)
        else:
            become(node, aten.contiguous.default, source)

    def copy(self, node: Any) -> None:
        self._reformat(node, node.args[0])

    def view(self, node: Any) -> None:
        if value_of(node).dtype == value_of(node.args[0]).dtype:
            become(node, aten.reshape.default, node.args[0], list(value_of(node).shape))

    def activation(self, node: Any) -> None:
        packet, name = packet_of(node), _ACTIVATIONS.get(packet_of(node))
        if packet in (aten.hardtanh, aten.clamp):
            name = _CLAMPS.get(tuple(arguments_of(node).values())[1:])
        elif packet is aten.gelu and arguments_of(node)["approximate"] == "none":
            name = "gelu"
        if name is not None and value_of(node.args[0]).dtype.is_floating_point:
            become(node, layers.activate, node.args[0], name)

    def product(self, node: Any) -> None:
        for x, gate in (node.args[:2], node.args[1::-1]):
            name = gate.args[1] if packet_of(gate) is layers.activate else getattr(packet_of(gate), "__name__", None)
            if name in _GATES and gate.args[0] is x and is_pure(gate):
                return become(node, layers.activate, x, _GATES[name])


_RULES: dict[Any, Callable[[_Rules, Node], None]] = {
    **dict.fromkeys((aten.conv2d, aten.convolution), _Rules.convolution),
    **dict.fromkeys((aten.clone, aten.contiguous, aten.detach, aten.alias), _Rules.copy),
    **dict.fromkeys((aten.view, aten._unsafe_view, aten._reshape_alias), _Rules.view),
    **dict.fromkeys((*_ACTIVATIONS, aten.hardtanh, aten.clamp, aten.gelu), _Rules.activation),
    aten.linear: _Rules.linear,
    aten.batch_norm: _Rules.batch_norm,
    aten.mul: _Rules.product,
}


def canonicalise(graph: Graph) -> None:
    rules = _Rules(graph)
    for node in list(graph.nodes):
        if node.target is not operator.getitem and node.users and is_pure(node):
            rule = _Rules.operation if node.target in OPERATIONS else _RULES.get(packet_of(node))
            if rule is not None and (node not in rules.constants or rule is _Rules.operation):
                rule(rules, node)
