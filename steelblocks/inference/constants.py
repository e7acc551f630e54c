"""Computes once what depends only on the weights. Plans for other shapes share the results."""

import dataclasses
import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from steelblocks.inference.graph import constants_of


@dataclasses.dataclass(eq=False)
class Constant:
    """It keeps the tensors that it was computed from, since its key holds their ids."""

    value: Any
    sources: list[Tensor]


Cache = weakref.WeakValueDictionary[bytes, Constant]


def _evaluate(node: Any, values: dict[Node, Any], sources: list[Tensor]) -> Any:
    """Without recursion, which a long chain of weights would exhaust."""
    pending = [node]
    while pending:
        top = pending[-1]
        if missing := [x for x in top.all_input_nodes if x not in values]:
            pending += missing
        elif pending.pop() in values:
            continue
        elif top.op == "get_attr":
            sources.append(top.meta["tensor"])
            values[top] = sources[-1].detach()  # which keeps this memory, even if the model's tensor gets another
        else:
            args, kwargs = map_arg((top.args, top.kwargs), values.__getitem__)
            values[top] = top.target(*args, **kwargs)
    return values[node]


@torch.inference_mode(False)
@torch.no_grad()
def compute_constants(graph: Graph, cache: Cache) -> dict[Node, Constant]:
    """Those that the rest of the graph reads. The cache must be emptied when a weight changes."""
    constants, found = constants_of(graph), {}
    keys: dict[Node, bytes] = {}
    for node in filter(constants.__contains__, graph.nodes):
        recipe = id(node.meta["tensor"]) if node.op == "get_attr" else node.target
        described = repr((recipe, map_arg((node.args, node.kwargs), keys.__getitem__)))
        keys[node] = key = hashlib.blake2b(described.encode(), digest_size=16).digest()
        if not constants.issuperset(node.users):
            if (constant := cache.get(key)) is None:
                sources: list[Tensor] = []
                constant = cache[key] = Constant(_evaluate(node, {}, sources), sources)
            found[node] = constant
    return found
