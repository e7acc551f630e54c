"""Frees a graph of its operators that work in place, so that the rewrites may move, merge and lay out the rest."""

import collections
import dataclasses
import operator
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph, Node

from steelblocks import _torch
from steelblocks.inference.graph import Memory, Uncapturable, add_before, aten, packet_of, value_of, written_by

# Out of place, these give booleans.
_TESTS = {
    *(aten.eq_, aten.ne_, aten.lt_, aten.le_, aten.gt_, aten.ge_),
    *(aten.logical_and_, aten.logical_or_, aten.logical_xor_, aten.logical_not_),
}


def _copy(x: Tensor, stride: Sequence[int]) -> Tensor:
    return x.new_empty_strided(x.shape, stride).copy_(x)


def _nodes_by_memory(graph: Graph) -> dict[Memory, list[Node]]:
    groups = collections.defaultdict(list)
    for node in graph.nodes:
        if "value" in node.meta:
            groups[value_of(node).memory].append(node)
    return groups


def _make_out_of_place(node: Node, groups: dict[Memory, list[Node]], order: dict[Node, int]) -> None:
    """Only if the memory is never again read but through this node's result, as after `relu_` or `+=`."""
    if written_by(node) != [*node.args[:1]] or (variant := _torch.out_of_place(node.target)) is None:
        return
    value, place = value_of(node), order[node]
    earlier = [other for other in groups[value.memory] if order[other] < place]
    if any(order[user] > place for other in earlier for user in other.users):
        return
    is_mixed = any(value_of(x).dtype != value.dtype for x in node.all_input_nodes)
    if is_mixed or not value.dtype.is_floating_point or packet_of(node) in _TESTS:  # the dtype could change
        return
    fresh = dataclasses.replace(value.memory)
    node.target = variant
    groups[value.memory], groups[fresh] = earlier, groups[value.memory][len(earlier) :]
    for other in groups[fresh]:
        value_of(other).memory = fresh


def _pin(nodes: list[Node], order: dict[Node, int]) -> None:
    """Gives one memory's nodes a private copy with the model's strides. A read before a write gets a copy too."""
    base, *views = nodes
    members = {*nodes, *(view.all_input_nodes[0] for view in views if view.target is operator.getitem)}
    if value_of(base).memory.owner != "call" or not all(members.intersection(x.all_input_nodes) for x in views):
        raise Uncapturable("it counts on where an argument or a tensor of several results lies in memory")
    readers = list(base.users)
    private = add_before(base.next, _copy, base, value_of(base).stride, like=base)
    for reader in readers:
        reader.replace_input_with(base, private)
    order[private] = order[base]
    members = members - {base} | {private}
    writers = [user for x in members for user in x.users if x in written_by(user)]
    last_write = max((order[writer] for writer in writers), default=-1)
    for node in (*members, *writers):
        node.meta["is_pinned"] = True
    for x in members:
        for reader in [user for user in x.users if user not in members and user not in writers]:
            if order[reader] < last_write and "value" in x.meta:
                copy = add_before(reader, aten.clone.default, x, like=x)
                copy.meta["is_pinned"], order[copy] = True, order[reader]
                reader.replace_input_with(x, copy)


def remove_mutations(graph: Graph) -> None:
    """What must stay in place, or counts on strides, is pinned: no rewrite touches it."""
    order, groups = {node: index for index, node in enumerate(graph.nodes)}, _nodes_by_memory(graph)
    for node in graph.nodes:
        if written_by(node) and "value" in node.meta:
            _make_out_of_place(node, groups, order)
    touchy = [x for node in graph.nodes for x in written_by(node)]
    touchy += [node for node in graph.nodes if packet_of(node) is aten.as_strided]
    for memory in dict.fromkeys(value_of(x).memory for x in touchy):
        if memory.owner != "model":
            _pin(groups[memory], order)
