"""Runs a graph's convolutions in bf16 or INT8 on the CPU, and keeps the maps between them in that format.

A layer writes the format that its readers take. Our other operations work on bf16 maps in either precision, where the
processor has it. A map that anything else reads stays in fp32, and is converted for the layers among its readers.
"""

import collections
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks import backends
from steelblocks.inference import joins, layers, lowering
from steelblocks.inference.calibration import ERROR, Calibration, Ranges, range_of
from steelblocks.inference.canonical import call_operation
from steelblocks.inference.graph import add_before, aten, become, constants_of, packet_of, value_of
from steelblocks.inference.routes import by_channel, channels_of, is_fp32_map, routes_of
from steelblocks.ops import max_pool, pool_pyramid
from steelblocks.ops.quantise import encoding_for
from steelblocks.ops.window import Window

DTYPES = {"bf16": torch.bfloat16, "int8": torch.uint8}
MAX_ERROR = 0.03  # of one layer's output in INT8, as a share of its size. Above it, the layer stays in higher precision
FEW_WEIGHTS = 1 << 18  # a layer of fewer on a single pixel, as in a squeeze-and-excitation gate, takes no time
# Our operations that give bf16 for bf16, and how many of their first maps may be in it. Offsets stay in fp32.
_ON_BF16 = dict.fromkeys(("pixel_mlp", "strip_gate", "attention", "pool", "unpool", "blend", "eca", "gate"))
_ON_BF16 |= {"deform_conv": 1, "sobel_stem": 0}


@dataclasses.dataclass
class Precision:
    """What all the plans of a deployed model compute in. A `calibration` watches them instead."""

    dtype: torch.dtype = torch.float32
    ranges: Ranges = dataclasses.field(default_factory=dict)
    calibration: Calibration | None = None
    encodings: dict[bytes, Tensor] = dataclasses.field(default_factory=dict)  # one of each, so plans share weights


class _Format(NamedTuple):
    dtype: torch.dtype = torch.float32
    encoding: Tensor | None = None


def _on_cpu(name: str, tensors: Sequence[Tensor | None], options: dict[str, Any]) -> list[Tensor]:
    """For a kernel that takes formats that its operation does not."""
    return backends.kernels_of("cpu", name).forward(*tensors, **options)


class _Reduction:
    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.graph, self.precision, self.routes = graph, precision, routes_of(graph)
        self.kernels = backends.kernels_of("cpu", "low_precision")
        self.higher = torch.bfloat16 if self.kernels.has_products(torch.bfloat16) else torch.float32
        constants = constants_of(graph)
        convolutions = graph.find_nodes(op="call_function", target=layers.convolve)
        operands = {node: self._operand(node) for node in convolutions if node not in constants}
        self.operands = {node: dtype for node, dtype in operands.items() if dtype != torch.float32}
        blocks = {node: self._maps_in_bf16(node, constants) for node in graph.nodes if node not in constants}
        self.blocks = {node: maps for node, maps in blocks.items() if maps is not None}
        self.wanted = self._find_wanted()
        self.formats: dict[Node, _Format] = collections.defaultdict(_Format)
        self._converted: dict[tuple[Node, torch.dtype, int], Node] = {}

    def _range(self, node: Node) -> Tensor | None:
        return range_of(node, self.routes, self.precision.ranges)

    def _operand(self, node: Any) -> torch.dtype | None:
        """What a layer multiplies. A depthwise one reads any format, and gets None."""
        input, geometry = node.kwargs["input"], node.kwargs["geometry"]
        if not is_fp32_map(node) or lowering.kernel_for(node).backend != "cpu":
            return torch.float32
        channels, filters = channels_of(input), channels_of(node)
        if 1 < geometry.groups == channels == filters:
            return None
        is_gate = value_of(input).shape[2:] == (1, 1) and channels * filters < FEW_WEIGHTS
        if is_gate or (geometry.groups > 1 and channels // geometry.groups % self.kernels.ALIGNMENT):
            return torch.float32
        if self.precision.dtype != torch.uint8:
            return self.precision.dtype
        error = self.precision.ranges.get(node.meta["label"] + ERROR)
        if error is None or self._range(input) is None:
            node.meta["precision"] = "not in INT8: calibration did not see it"
        elif error > MAX_ERROR:
            node.meta["precision"] = f"not in INT8: its error would be {float(error):.0%}"
        elif channels // geometry.groups * geometry.size[0] * geometry.size[1] < 1 << 16:  # or its sums could overflow
            return torch.uint8
        return self.higher

    def _maps_in_bf16(self, node: Any, constants: set[Node]) -> list[Node] | None:
        """The maps to give in bf16 to a norm or to one of our operations, or None unless it is to run on bf16."""
        name = node.args[0] if node.target is call_operation else None
        if self.higher != torch.bfloat16 or not (node.target is layers.normalise or name in _ON_BF16):
            return None
        maps = [x for x in node.all_input_nodes if x not in constants]
        is_led_by_a_map = name is None or node.args[1][0] is maps[0]
        return maps[: _ON_BF16.get(name or "")] if is_led_by_a_map and all(map(is_fp32_map, maps)) else None

    def _find_wanted(self) -> dict[Node, set[torch.dtype]]:
        """The formats that each map's readers ask for."""
        wanted: dict[Node, set[torch.dtype]] = collections.defaultdict(set)
        for node in reversed(self.graph.nodes):
            if node in self.operands:
                input, dtype = node.kwargs["input"], self.operands[node]
                if dtype is not None:
                    wanted[input].add(torch.float32 if channels_of(input) % self.kernels.ALIGNMENT else dtype)
            elif node in self.blocks:
                for x in node.all_input_nodes:
                    wanted[x].add(torch.bfloat16 if x in self.blocks[node] else torch.float32)
            else:
                for x in node.all_input_nodes:
                    wanted[x] |= wanted[node] if self._only_routes(node) else {torch.float32}
        return wanted

    def _only_routes(self, node: Node) -> bool:
        are_pieces = (user.target is operator.getitem and user in self.routes for user in node.users)
        return node in self.routes or (bool(node.users) and all(are_pieces))

    def _storage(self, node: Node) -> torch.dtype:
        wanted = self.wanted[node] or {self.precision.dtype}
        dtype = max(wanted, key=lambda dtype: dtype.itemsize)
        return self.higher if dtype == torch.uint8 and self._range(node) is None else dtype

    def _fresh_format(self, node: Node, dtype: torch.dtype) -> _Format:
        extremes = self._range(node) if dtype == torch.uint8 else None
        return _Format(dtype, None if extremes is None else encoding_for(extremes))

    def _constant(self, encoding: Tensor | None, before: Node) -> Node | None:
        if encoding is None:
            return None
        with self.graph.inserting_before(before):
            node = self.graph.create_node("get_attr", "encoding")
        node.meta["tensor"] = self.precision.encodings.setdefault(encoding.numpy().tobytes(), encoding.contiguous())
        return node

    def _in_format(self, x: Node, dtype: torch.dtype, before: Node, padding: int = 0) -> Node:
        old = self.formats[x]
        if old.dtype == dtype and not padding:
            return x
        if (x, dtype, padding) not in self._converted:
            new = self._fresh_format(x, dtype)
            if new.encoding is not None and padding:
                new = new._replace(encoding=F.pad(new.encoding, (0, padding), value=1))
            encodings = self._constant(old.encoding, before), self._constant(new.encoding, before)
            node = add_before(
                before, self.kernels.convert, x, encodings[0], dtype, encodings[1], channels_of(x) + padding, like=x
            )
            self._converted[x, dtype, padding], self.formats[node] = node, new
        return self._converted[x, dtype, padding]

    def _route(self, node: Any) -> None:
        runs = self.routes[node]
        if node.target is operator.getitem and not self._only_routes(node.args[0]):
            return  # its source has been given fp32, for the sake of the other pieces
        if joins.is_join(node):
            dtype = self._storage(node)
            runs = [run._replace(node=self._in_format(run.node, dtype, node)) for run in runs]
            node.update_arg(0, [run.node for run in runs])
            node.meta["reason"] = joins.obstacle(node)
        dtype = self.formats[runs[0].node].dtype
        self.formats[node] = _Format(dtype, by_channel(runs, lambda x: self.formats[x].encoding))
        if dtype != torch.float32 and packet_of(node) is aten.max_pool2d:
            pooled = add_before(node, _on_cpu, max_pool.operation.name, [runs[0].node], lowering.pool_options(node))
            become(node, operator.getitem, pooled, 0)
        elif dtype != torch.float32 and node.target is operator.getitem and node.args[0].args[0] == "pool_pyramid":
            become(node.args[0], _on_cpu, pool_pyramid.operation.name, [runs[0].node], {})

    def _layer(self, node: Any) -> None:
        named, dtype, input = node.kwargs, self.operands[node], node.kwargs["input"]
        channels, skip, fused = channels_of(input), named.get("skip"), node.meta.setdefault("fused", [])
        input = input if dtype is None else self._in_format(input, dtype, node, -channels % self.kernels.ALIGNMENT)
        parts, window = [input], named["geometry"].window
        if input in self.routes and joins.is_join(input) and not input.meta["reason"]:
            pieces = joins.parts_of(input)
            parts, window, fused[:0] = [part.node for part in pieces], None, joins.words_for(pieces)
        given = self.formats[input]
        self.formats[node] = made = self._fresh_format(node, self._storage(node))
        formats = given, _Format() if skip is None else self.formats[skip], made
        encodings = [self._constant(format.encoding, node) for format in formats]
        shape, geometry = value_of(node).shape, named["geometry"]
        winograd = (dtype, geometry.groups) == (torch.bfloat16, 1)
        winograd = winograd and self.kernels.suits_winograd(shape, channels, geometry.size, Window(*geometry.window))
        layer = add_before(node, self.kernels.prepare, named["filters"], channels, given.dtype, encodings[0], winograd)
        options = {"shape": shape, "dtype": made.dtype, "window": window}
        options |= {"activation": named.get("activation", "none"), "skip_first": named.get("skip_first", False)}
        node.meta.setdefault("layer", "convolution")
        node.meta.setdefault("precision", {torch.uint8: "in INT8", torch.bfloat16: "in bf16"}.get(given.dtype))
        become(node, self.kernels.convolve, parts, layer, skip, encodings, **options)

    def _block(self, node: Any) -> None:
        for x in node.all_input_nodes:
            node.replace_input_with(
                x, self._in_format(x, torch.bfloat16 if x in self.blocks[node] else torch.float32, node)
            )
        if not self.blocks[node]:  # the stem, which rounds the image as it reads it
            name, tensors, options = node.args
            become(node, _on_cpu, name, tensors, {**options, "dtype": torch.bfloat16})
        results = [node] if node.target is layers.normalise else [user for user in node.users if user.args[1] == 0]
        self.formats.update(dict.fromkeys(results, _Format(torch.bfloat16)))
        node.meta["precision"] = "on bf16 maps"

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if node in self.routes:
                self._route(node)
            elif node in self.operands:
                self._layer(node)
            elif node in self.blocks:
                self._block(node)
            elif not self._only_routes(node):
                for x in [x for x in node.all_input_nodes if self.formats[x].dtype != torch.float32]:
                    node.replace_input_with(x, self._in_format(x, torch.float32, node))


def reduce_precision(graph: Graph, precision: Precision) -> None:
    _Reduction(graph, precision).run()
