"""A graph as it stands, ready to be run node by node."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg

from steelblocks.inference.constants import Cache, compute_constants
from steelblocks.inference.graph import constants_of

Observer = Callable[[Node, Mapping[str, Any], Any], None]  # of a node, its keyword arguments and its value


class Steps:
    """Later changes to the graph leave it as it is."""

    def __init__(self, graph: Graph, cache: Cache, observe: Observer | None = None) -> None:
        self.constants, fixed, output = compute_constants(graph, cache), constants_of(graph), graph.output_node()
        self._inputs, self._outputs, self._observe = graph.find_nodes(op="placeholder"), output.args, observe
        calls = [node for node in graph.nodes if node.op == "call_function" and node not in fixed]
        last_reader = {x: node for node in (*calls, output) for x in node.all_input_nodes}
        self._calls: list[Any] = [
            (node, node.target, (node.args, node.kwargs), [x for x in node.all_input_nodes if last_reader[x] is node])
            for node in calls
        ]

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        values = {node: constant.value for node, constant in self.constants.items()}
        values.update(zip(self._inputs, inputs, strict=True))
        for node in self._inputs if self._observe is not None else ():
            self._observe(node, {}, values[node])  # type: ignore[misc]
        for node, function, arguments, spent in self._calls:
            args, kwargs = map_arg(arguments, values.__getitem__)
            values[node] = function(*args, **kwargs)
            if self._observe is not None:
                self._observe(node, kwargs, values[node])
            for x in spent:
                del values[x]
        return map_arg(self._outputs, values.__getitem__)
