"""What the stages know about the nodes of a `torch.fx.Graph`.

Placeholders are the call's tensors. A `get_attr` node stands for a weight, or any other tensor that the call did not
make. Every node that gives a tensor has a `Value`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Graph, Node

from steelblocks import _torch

aten = torch.ops.aten


class Uncapturable(Exception):
    """Why a call must run as it is written. Unless it is `final`, a later call may do better."""

    def __init__(self, reason: str, final: bool = True) -> None:
        super().__init__(reason)
        self.final = final


@dataclass(eq=False)
class Memory:
    """A storage, which views share."""

    owner: Literal["caller", "model", "call"]
    depends_on_input: bool = False


@dataclass
class Value:
    """A tensor, as the model itself made it. After the rewrites its strides may differ."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    memory: Memory

    def stand_in(self, *shape: int) -> Tensor:
        """A tensor without memory of its own, for asking a back end what it takes."""
        return torch.empty((), dtype=self.dtype, device=self.device).expand(shape or self.shape)


def value_of(node: Node) -> Value:
    return node.meta["value"]


def packet_of(node: Any) -> Any:
    """The operator that a node calls, whichever its overload."""
    return getattr(node.target, "overloadpacket", node.target) if isinstance(node, Node) else None


def arguments_of(node: Any) -> dict[str, Any]:
    """All the arguments of one of torch's operators, by name."""
    parameters = _torch.schema_of(node.target).arguments
    given = {parameter.name: value for parameter, value in zip(parameters, node.args, strict=False)}
    return {parameter.name: parameter.default_value for parameter in parameters} | given | node.kwargs


def written_by(node: Any) -> list[Node]:
    """The arguments that an operator changes in place."""
    schema = _torch.schema_of(node.target)
    if schema is None or not schema.is_mutable:
        return []
    arguments = arguments_of(node)
    written: list[Node] = []
    for parameter in schema.arguments:
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            torch.fx.map_arg(arguments[parameter.name], written.append)
    return written


def add_before(node: Node, function: Callable[..., Any], *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
    """A new call ahead of `node`. It gives a tensor of the shape of `like`, if that is given."""
    with node.graph.inserting_before(node):
        added = node.graph.create_node("call_function", function, args, kwargs, "value")
    if like is not None:
        added.meta["value"] = value_of(like)
    return added


def become(node: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Makes a node compute its value another way. What it then no longer needs is removed."""
    former = node.all_input_nodes
    node.target, node.args, node.kwargs = function, args, kwargs
    _remove_unused(former)


def bypass(node: Node, source: Node) -> None:
    node.replace_all_uses_with(source)
    _remove_unused([node])


def is_pure(node: Node) -> bool:
    """True if a call may be dropped, or made once and for all."""
    return node.op == "call_function" and not node.meta.get("is_pinned")


def _remove_unused(nodes: list[Node]) -> None:
    removed = set()
    while nodes:
        node = nodes.pop()
        if not node.users and node not in removed and is_pure(node):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
            removed.add(node)


def remove_unused(graph: Graph) -> None:
    _remove_unused(list(graph.nodes))


def constants_of(graph: Graph) -> set[Node]:
    """The nodes that depend only on the weights."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op == "get_attr" or (is_pure(node) and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found
