"""Names for a graph's nodes that do not depend on the shapes of a call."""

import collections
from collections.abc import Mapping

from torch.fx import Graph, Node

from steelblocks.inference.graph import constants_of, packet_of


def label(graph: Graph, names: Mapping[int, str], prefix: str) -> None:
    """Gives each node that depends on the input an "owner", a "place" and a "label" in its `meta`.

    The owner is the module whose weights it reads, if any. The place is that, or else the place of its first input. The
    label is unique: the owner's name, or the place and the operator's, with a number from its second use on.

    Args:
        names: The model's tensors' names, by their ids.
    """
    constants, counts = constants_of(graph), collections.Counter[str]()
    owners: dict[Node, str] = {}
    for node in graph.nodes:
        owner = next((owners[x] for x in node.all_input_nodes if x in owners), None)
        if node.op == "get_attr" and id(node.meta["tensor"]) in names:
            owner = (prefix + names[id(node.meta["tensor"])]).rpartition(".")[0] or "the model"
        if node in constants:
            owners.update({node: owner} if owner else {})
            continue
        earlier = (x.meta["place"] for x in node.all_input_nodes if x not in constants)
        place = owner or next(earlier, f"{prefix}input")
        name = owner or f"{place}/{getattr(packet_of(node), '__name__', node.op).strip('_')}"
        counts[name] += 1
        node.meta.update(owner=owner, place=place, label=name if counts[name] == 1 else f"{name}#{counts[name]}")
