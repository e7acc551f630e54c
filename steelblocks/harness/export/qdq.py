"""Puts an ONNX graph's convolutions in INT8, as pairs of QuantizeLinear and DequantizeLinear that runtimes fuse.

A runtime's integer convolution takes one step for a whole map. So each channel is stretched to fill that range before
it is quantised, and the filters undo that. All between the convolutions, and the decoding of boxes, stays in fp32.
"""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from steelblocks.inference.calibration import Layer
from steelblocks.inference.low_precision import MAX_ERROR
from steelblocks.ops.quantise import by_weight, integer_weights, reach_of

# Without VNNI, a runtime adds pairs of products in 16 bits, which codes above 128 can overflow. Those are rare, unless
# the code of zero is high. A layer that reads such a map gets 7-bit weights.
HIGH_ZERO = 64
SILU_FLOOR = -8.0  # below which SiLU is all but zero


def _encoding(extremes: Tensor) -> tuple[Tensor, int]:
    """A step for each channel, and the one code of zero that makes them finest."""
    (below, above), zeros = reach_of(extremes), torch.arange(256.0)[:, None]
    steps = (below / zeros.clamp(min=1e-3)).maximum(above / (255 - zeros).clamp(min=1e-3)).clamp(min=1e-8)
    zero = int(steps.log().sum(1).argmin())
    return steps[zero], zero


class _Writer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, list[onnx.NodeProto]()
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self._gated = {node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
        self._inputs: dict[str, tuple[str, Tensor, int]] = {}

    def tensor(self, name: str) -> Tensor:
        return torch.tensor(numpy_helper.to_array(self.stored[name]))

    def _add(self, operator: str, *inputs: str | Tensor, output: str = "", **attributes: Any) -> str:
        name = f"int8/{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{index}" for index, x in enumerate(inputs)]
        for x, stored in zip(inputs, names, strict=True):
            if isinstance(x, Tensor):
                self.graph.initializer.append(numpy_helper.from_array(x.numpy(), stored))
        self.nodes.append(helper.make_node(operator, names, [output or name], name, **attributes))
        return output or name

    def _in_codes(self, x: str, zero: int) -> str:
        terms = torch.tensor(1.0), torch.tensor(zero, dtype=torch.uint8)
        return self._add("DequantizeLinear", self._add("QuantizeLinear", x, *terms), *terms)

    def _input(self, x: str, extremes: Tensor) -> tuple[str, Tensor, int]:
        if x not in self._inputs:
            steps, zero = _encoding(extremes)
            self._inputs[x] = self._in_codes(self._add("Mul", x, 1 / steps[None, :, None, None]), zero), steps, zero
        return self._inputs[x]

    def convolution(self, node: onnx.NodeProto, layer: Layer) -> None:
        x, steps, input_zero = self._input(node.input[0], layer.input_range)
        weight, output = self.tensor(node.input[1]), node.output[0]
        bias = self.tensor(node.input[2]) if len(node.input) > 2 else torch.zeros(len(weight))
        # With dynamic shapes, OpenVINO can get an integer layer's bias wrong, unless a SiLU follows.
        later = torch.zeros_like(bias) if output in self._gated else bias
        floor = SILU_FLOOR if layer.activation == "silu" else -torch.inf
        sums_steps, zero = _encoding(layer.sums_range.clamp(min=floor) - later)
        weight, bias = weight * by_weight(steps, weight) / sums_steps[:, None, None, None], (bias - later) / sums_steps
        limit = 127 if input_zero < HIGH_ZERO else 64
        codes, scale = integer_weights(weight, limit, (bias.abs() / 2**30).clamp(min=1e-9))
        integers = [codes.to(torch.int8), *([(bias / scale).round().int()] if bias.any() else [])]
        filters = [self._add("DequantizeLinear", x, scale, x.new_zeros(len(x)), axis=0) for x in integers]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        sums = self._in_codes(self._add("Conv", x, *filters, **attributes), zero)
        sums = self._add("Mul", sums, sums_steps[None, :, None, None], output="" if later.any() else output)
        if later.any():
            self._add("Add", sums, later[None, :, None, None], output=output)


def _feed_convolutions(graph: onnx.GraphProto) -> set[str]:
    """The values that any convolution's input depends on."""
    names = set[str]()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or names.intersection(node.output):
            names.update(node.input)
    return names


def quantise(graph: onnx.GraphProto, layers: Sequence[Layer]) -> None:
    """Each Conv is known by its filters. The first and last stay in fp32, as does any that is sensitive or unknown."""
    writer, inner = _Writer(graph), _feed_convolutions(graph)
    for node in graph.node:
        layer = None
        is_inner = node.op_type == "Conv" and node.output[0] in inner and node.input[0] != graph.input[0].name
        if is_inner and writer.stored.keys() >= {*node.input[1:]}:
            weight = writer.tensor(node.input[1])
            alike = (x for x in layers if x.weight.shape == weight.shape)
            layer = next((x for x in alike if (x.weight - weight).norm() <= 1e-4 * weight.norm()), None)
        if layer is None or layer.error > MAX_ERROR:
            writer.nodes.append(node)
        else:
            writer.convolution(node, layer)
    if len(writer.nodes) == len(graph.node):
        raise ValueError(
            "the checkpoint's INT8 ranges suit none of its layers; measure them again with --calibrate DATA"
        )
    read = {name for node in writer.nodes for name in node.input}
    kept = [tensor for tensor in graph.initializer if tensor.name in read]
    graph.CopyFrom(helper.make_graph(writer.nodes, graph.name, graph.input, graph.output, kept))
