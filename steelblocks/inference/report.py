"""Says in words what the rewrites did to a graph."""

import collections
from collections.abc import Mapping

from torch.fx import Graph, Node

from steelblocks.inference import layers
from steelblocks.inference.canonical import call_operation
from steelblocks.inference.graph import aten, constants_of, packet_of

_WORDS = {aten.cat: "concatenation", aten.add: "sum"}


def describe(graph: Graph, names: Mapping[int, str]) -> list[str]:
    """A line for each layer, and for each thing that stayed unfused. `names` has the model's tensors' by their ids."""
    constants, lines, by_torch = constants_of(graph), [], collections.Counter[str]()
    owners: dict[Node, str] = {}
    place = "the input"
    for node in graph.nodes:
        owner = next((owners[x] for x in node.all_input_nodes if x in owners), None)
        if node.op == "get_attr" and id(node.meta["tensor"]) in names:
            owners[node] = names[id(node.meta["tensor"])].rpartition(".")[0] or "the model"
        elif node in constants and owner is not None:
            owners[node] = owner
        elif node not in constants:
            place, reason = owner or place, node.meta.get("reason")
            if "layer" in node.meta:
                work = " + ".join([node.meta["layer"], *node.meta.get("fused", ())])
                lines.append(f"{place}: {work}" + (f", not folded: {reason}" if reason else ""))
            elif node.target is call_operation:
                lines.append(f"{owner or f'after {place}'}: {node.args[0]}")
            elif reason:
                what = node.args[1] if node.target is layers.activate else _WORDS[packet_of(node)]
                lines.append(f"after {place}: {what}, not fused: {reason}")
            elif getattr(node.target, "namespace", None) == "aten" and not node.target.is_view:
                by_torch[packet_of(node).__name__] += 1
    if by_torch:
        lines.append("left to torch: " + ", ".join(f"{name} ×{count}" for name, count in by_torch.most_common()))
    return lines
