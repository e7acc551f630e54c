"""Turns a linear layer that the CPU's kernels take into a 1×1 convolution. A GPU's are left to cuBLAS."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks.inference import layers
from steelblocks.inference.graph import Value, add_before, become, value_of
from steelblocks.ops import conv


def _as_column(x: Tensor) -> Tensor:
    """Vectors along the last axis, as the pixels of a channels-last map one wide."""
    return x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)


def _from_column(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.permute(0, 2, 3, 1).reshape(shape)


def _column_like(value: Value) -> Value:
    return dataclasses.replace(value, shape=torch.Size([1, value.shape[-1], value.shape[:-1].numel(), 1]))


def linear_as_convolutions(graph: Graph) -> None:
    columns: dict[Any, Node | None] = {None: None}
    for node in graph.find_nodes(op="call_function", target=layers.linear):
        value, named = value_of(node), dict(node.kwargs)
        node.meta["layer"], one = "linear", value.stand_in(1, 1, 1, 1)
        options = {"window": layers.POINTWISE.window, "groups": 1, "activation": "none"}
        if conv.operation.backend(one, one, None, None, **options) != "cpu":
            node.update_kwarg("filters", add_before(node, layers.in_dtype, named["filters"], value.dtype))
            continue
        for name in ("input", "skip"):
            x: Any = named.get(name)
            if x not in columns:
                columns[x] = column = add_before(node, _as_column, x)
                column.meta["value"] = _column_like(value_of(x))
            named[name] = columns[x]
        columns[node] = product = add_before(node, layers.convolve, **named, geometry=layers.POINTWISE)
        product.meta, node.meta = {**node.meta, "value": _column_like(value)}, {"value": value}
        become(node, _from_column, product, value.shape)
