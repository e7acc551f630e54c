"""Says in words what the rewrites did to a graph."""

import collections

from torch.fx import Graph

from steelblocks.inference import layers
from steelblocks.inference.canonical import call_operation
from steelblocks.inference.graph import aten, packet_of

_WORDS = {aten.cat: "concatenation", aten.add: "sum", layers.normalise: "batch_norm"}


def describe(graph: Graph) -> list[str]:
    """A line for each layer, and for each thing that stayed unfused."""
    lines, by_torch = [], collections.Counter[str]()
    for node in (node for node in graph.nodes if "place" in node.meta):
        place, reason = node.meta["owner"] or f"after {node.meta['place']}", node.meta.get("reason")
        if "layer" in node.meta:
            work = " + ".join([node.meta["layer"], *node.meta.get("fused", ())])
            remarks = [node.meta.get("precision"), reason and f"not folded: {reason}"]
            lines.append(", ".join(filter(None, [f"{place}: {work}", *remarks])))
        elif node.target is call_operation or "precision" in node.meta:
            lines.append(", ".join(filter(None, [f"{place}: {node.args[0]}", node.meta.get("precision")])))
        elif reason:
            what = node.args[1] if node.target is layers.activate else _WORDS[packet_of(node)]
            lines.append(f"{place}: {what}, not fused: {reason}")
        elif getattr(node.target, "namespace", None) == "aten" and not node.target.is_view:
            by_torch[packet_of(node).__name__] += 1
    if by_torch:
        lines.append("left to torch: " + ", ".join(f"{name} ×{count}" for name, count in by_torch.most_common()))
    return lines
