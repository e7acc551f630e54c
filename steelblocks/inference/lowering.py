"""Gives each layer to the back end that takes it, channels-last and with its weights packed. The rest is torch's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks import backends
from steelblocks.inference import joins, layers
from steelblocks.inference.canonical import call_operation
from steelblocks.inference.graph import add_before, arguments_of, aten, become, constants_of, is_pure, value_of
from steelblocks.ops import conv, deform_conv, joined_conv, max_pool
from steelblocks.ops.folding import Filters
from steelblocks.ops.operation import Operation
from steelblocks.ops.reformat import to_channels_last


@dataclasses.dataclass(eq=False)
class Kernel:
    """A convolution of one map or several, on a back end."""

    operation: Operation
    backend: str
    options: dict[str, Any]

    def __call__(self, maps: Sequence[Tensor], filters: Filters, *skip: Tensor | None) -> Tensor:
        return self.operation.launch((*maps, *filters, *skip), self.backend, self.options)[0]


def _pack(weight: Tensor, backend: str, in_channels: int, *hints: int) -> Any:
    if backend == "reference":
        return weight.contiguous(memory_format=torch.channels_last)
    return backends.kernels_of(backend, "conv").pack(weight, in_channels, *hints)


def _packed(filters: Filters, *how: Any) -> Filters:
    return filters._replace(weight=_pack(filters.weight, *how))


def _weight_shape(node: Any) -> tuple[int, ...]:
    geometry = node.kwargs["geometry"]
    return value_of(node).shape[1], value_of(node.kwargs["input"]).shape[1] // geometry.groups, *geometry.size


def kernel_for(node: Any) -> Kernel:
    """For a `layers.convolve`."""
    like, named, shape = value_of(node).stand_in, node.kwargs, _weight_shape(node)
    options = {
        "window": named["geometry"].window,
        "groups": named["geometry"].groups,
        "activation": named.get("activation", "none"),
        "skip_first": named.get("skip_first", False),
    }
    tensors = value_of(named["input"]).stand_in(), like(*shape), like(shape[0]), named.get("skip") and like()
    return Kernel(conv.operation, conv.operation.backend(*tensors, **options), options)


def pool_options(node: Node) -> dict[str, Any]:
    named = arguments_of(node)
    size, padding = (tuple(named[name]) * (2 // len(named[name])) for name in ("kernel_size", "padding"))
    stride = tuple(named["stride"]) * (2 // len(named["stride"])) if named["stride"] else size
    return {"size": size, "stride": stride, "padding": padding, "ceil_mode": named["ceil_mode"]}


class _Lowering:
    def __init__(self) -> None:
        self._converted: dict[Node, Node] = {}

    def channels_last(self, x: Any, before: Node) -> Any:
        """Each map is converted once. That costs nothing where it already is so."""
        if x is not None and x not in self._converted:
            self._converted[x] = add_before(before, to_channels_last, x, like=x)
        return self._converted.get(x)

    @staticmethod
    def _filters(node: Any, *how: Any) -> Node:
        filters = add_before(node, layers.in_dtype, node.kwargs["filters"], value_of(node).dtype)
        return add_before(node, _packed, filters, *how)

    def _read_parts(self, node: Any, join: Node) -> bool:
        if reason := join.meta.setdefault("reason", joins.obstacle(join)):
            return not reason
        parts, like, channels = joins.parts_of(join), value_of(node).stand_in, value_of(join).shape[1]
        options = {"scales": [part.scale for part in parts], "activation": node.kwargs.get("activation", "none")}
        maps, filters = [value_of(part.node).stand_in() for part in parts], value_of(node).shape[1]
        backend = joined_conv.operation.backend(*maps, like(filters, channels, 1, 1), like(filters), **options)
        if backend == "reference":
            join.meta["reason"] = f"no kernel reads {len(parts)} parts in {value_of(join).dtype}"
            return False
        node.meta["fused"] = [*joins.words_for(parts), *node.meta.get("fused", ())]
        maps = [self.channels_last(part.node, node) for part in parts]
        become(node, Kernel(joined_conv.operation, backend, options), maps, self._filters(node, backend, channels))
        return True

    def convolution(self, node: Any) -> None:
        input = node.kwargs["input"]
        node.meta.setdefault("layer", "convolution")
        if joins.is_join(input) and self._read_parts(node, input):
            return
        kernel, shape, hints = kernel_for(node), value_of(input).shape, []
        if kernel.backend == "cpu":
            cpu = backends.kernels_of("cpu", "conv")
            hints = [cpu.transformed_size(shape, _weight_shape(node), kernel.options["window"])]
        input, skip = self.channels_last(input, node), self.channels_last(node.kwargs.get("skip"), node)
        filters = self._filters(node, kernel.backend, shape[1], *hints)
        if kernel.backend == "reference":
            become(node, layers.convolve, **{**node.kwargs, "input": input, "filters": filters, "skip": skip})
        else:
            become(node, kernel, [input], filters, skip)

    def norm(self, node: Any) -> None:
        node.meta["layer"] = "batch_norm"
        for name in ("input", "skip"):
            node.update_kwarg(name, self.channels_last(node.kwargs.get(name), node))

    def max_pool(self, node: Node) -> None:
        named = arguments_of(node)
        if len(value_of(node).shape) == 4 and set(named["dilation"]) == {1}:
            become(node, max_pool.max_pool, self.channels_last(named["self"], node), **pool_options(node))

    @staticmethod
    def deformable(node: Any, constants: set[Node]) -> None:
        name, (input, offset, weight, *rest), options = node.args
        backend = deform_conv.operation.backend(*(value_of(x).stand_in() for x in (input, offset, weight)), **options)
        if weight in constants and backend == "triton":  # whose kernels read it as a convolution's
            weight = add_before(node, _pack, weight, backend, value_of(input).shape[1])
            node.args = name, [input, offset, weight, *rest], options


def _cpu_matrices(*nodes: Node, ranks: Sequence[int]) -> Any:
    """The CPU's module for these operands, or None unless it takes them all."""
    for value in map(value_of, nodes):
        if value.dtype != torch.float32 or len(value.shape) not in ranks or not value.shape.numel():
            return None
    return "cpu" in backends.candidates(backends.choice.name, value.device.type, "matrices") and backends.kernels_of(
        "cpu", "matrices"
    )


def _product(node: Any) -> None:
    if kernels := _cpu_matrices(*node.args, ranks=(2, 3, 4)):
        become(node, kernels.product, *node.args, value_of(node).shape)


def _attention(node: Node) -> None:
    named = arguments_of(node)
    maps = named["query"], named["key"], named["value"]
    scale = value_of(maps[0]).shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    is_simple = named["attn_mask"] is None and not named["is_causal"] and scale > 0
    if is_simple and len({value_of(x).shape[:2] for x in maps}) == 1 and (kernels := _cpu_matrices(*maps, ranks=[4])):
        become(node, kernels.attention, *maps, float(scale))


def _concatenation(node: Node) -> None:
    named = arguments_of(node)
    if joins.is_join(node):
        node.meta["reason"] = joins.obstacle(node)
    elif kernels := _cpu_matrices(*named["tensors"], ranks=[3]):
        become(node, kernels.concatenation, named["tensors"], named["dim"], value_of(node).shape)


def lower(graph: Graph) -> None:
    lowering, constants = _Lowering(), constants_of(graph)
    rules: dict[Any, Any] = {
        layers.convolve: lowering.convolution,
        layers.normalise: lowering.norm,
        aten.max_pool2d.default: lowering.max_pool,
        aten.matmul.default: _product,
        aten.bmm.default: _product,
        aten.scaled_dot_product_attention.default: _attention,
        aten.cat.default: _concatenation,
    }
    for node in list(graph.nodes):
        if node in constants or not node.users or not is_pure(node):
            continue
        if node.target in rules:
            rules[node.target](node)
        elif node.target is call_operation and node.args[0] == "deform_conv":
            lowering.deformable(node, constants)
