"""Moves norms, rescalings, parallel branches, activations and skips into the layer before them.

The last node of a chain becomes the fused layer, so all that the layer reads is there in time. A node that stays
keeps the reason in its `meta`, and a layer keeps the list of what it took in.
"""

from typing import Any

from torch.fx import Graph, Node

from steelblocks.inference import layers
from steelblocks.inference.graph import add_before, aten, become, constants_of, is_pure, packet_of, value_of
from steelblocks.ops.folding import fold

_WEIGHTED = (layers.convolve, layers.linear)
_RESCALINGS = {aten.mul.Tensor: "mul", aten.div.Tensor: "div", aten.add.Tensor: "add", aten.sub.Tensor: "sub"}


def _obstacle(layer: Any, kinds: tuple[Any, ...], *, past_activation: bool = False, past_skip: bool = False) -> str:
    """Why nothing more can go into a layer, or an empty string."""
    if packet_of(layer) not in kinds:
        return "it follows no layer that could take it"
    if len(layer.users) > 1:
        return "the result of the layer before it is also read elsewhere"
    if layer.kwargs.get("activation", "none") != "none" and not past_activation:
        return "the layer before it ends in an activation"
    if layer.kwargs.get("skip") is not None and not past_skip:
        return "the layer before it ends in a skip"
    return ""


def _absorb(node: Node, layer: Any, what: str, **changes: Any) -> None:
    node.meta["fused"] = [*layer.meta.get("fused", ()), what]
    node.meta.pop("reason", None)
    become(node, layer.target, **{**layer.kwargs, **changes})


def _fold_norm(node: Any) -> None:
    layer = node.kwargs["input"]
    if reason := _obstacle(layer, (layers.convolve,)):
        node.meta["reason"] = reason
    else:
        _absorb(
            node, layer, "batch_norm", filters=add_before(node, fold, layer.kwargs["filters"], node.kwargs["terms"])
        )


def _fuse_activation(node: Any) -> None:
    layer, name = node.args
    if reason := _obstacle(layer, (*_WEIGHTED, layers.normalise), past_skip=packet_of(layer) in _WEIGHTED):
        node.meta["reason"] = reason
    elif layer.kwargs.get("skip") is None:
        _absorb(node, layer, name, activation=name)
    else:
        _absorb(node, layer, name, activation=name, skip_first=True)


def _is_per_channel(operand: Any, layer: Node, constants: set[Node]) -> bool:
    if not isinstance(operand, Node):
        return isinstance(operand, int | float)
    shape, behind = value_of(operand).shape, 3 if layer.target is layers.convolve else 1
    channels = shape[-behind] if len(shape) >= behind else 1
    return operand in constants and shape.numel() == channels


def _fold_rescaling(node: Any, constants: set[Node]) -> bool:
    how, value = _RESCALINGS[node.target], value_of(node)
    for layer, operand in (node.args, node.args[::-1])[: 2 if how in ("mul", "add") else 1]:
        if _obstacle(layer, _WEIGHTED) or not _is_per_channel(operand, layer, constants):
            continue
        if (value_of(layer).shape, value_of(layer).dtype) == (value.shape, value.dtype):
            _absorb(node, layer, how, filters=add_before(node, layers.rescaled, layer.kwargs["filters"], how, operand))
            return True
    return False


def _corner(outer: layers.Geometry, inner: layers.Geometry) -> list[int] | None:
    """Where one window's first tap lies among another's taps, or None unless all of its taps do."""
    corner = []
    for axis in range(2):
        first, remainder = divmod(outer.padding[axis] - inner.padding[axis], outer.dilation[axis])
        is_spaced_alike = inner.size[axis] == 1 or inner.dilation[axis] == outer.dilation[axis]
        if remainder or not is_spaced_alike or not 0 <= first <= outer.size[axis] - inner.size[axis]:
            return None
        corner.append(first)
    return corner if (outer.stride, outer.groups) == (inner.stride, inner.groups) else None


def _merge_branches(node: Node, layer: Any, other: Any) -> bool:
    """Two convolutions of one map, or a convolution and a norm of it, as in RepConv."""
    if _obstacle(layer, (layers.convolve,)) or _obstacle(other, (layers.convolve, layers.normalise)):
        return False
    geometry, filters = layer.kwargs["geometry"], layer.kwargs["filters"]
    corner = _corner(geometry, other.kwargs.get("geometry", layers.POINTWISE._replace(groups=geometry.groups)))
    if corner is None or layer.kwargs["input"] is not other.kwargs["input"]:
        return False
    if (branch := other.kwargs.get("filters")) is None:
        identity = add_before(node, layers.identity_like, filters, geometry.groups)
        branch = add_before(node, fold, identity, other.kwargs["terms"])
    _absorb(node, layer, "parallel branch", filters=add_before(node, layers.merged, filters, branch, corner))
    return True


def _fuse_sum(node: Any, order: dict[Node, int]) -> None:
    value = value_of(node)
    if node.args[0] is node.args[1] or not all(
        isinstance(x, Node) and (value_of(x).shape, value_of(x).dtype) == (value.shape, value.dtype) for x in node.args
    ):
        return
    earlier, later = sorted(node.args, key=order.__getitem__)
    if _merge_branches(node, earlier, later) or _merge_branches(node, later, earlier):
        return
    for layer, skip in ((later, earlier), (earlier, later)):
        if not (reason := _obstacle(layer, (*_WEIGHTED, layers.normalise), past_activation=True)):
            return _absorb(node, layer, "skip", skip=skip)
        node.meta.setdefault("reason", reason)


def fuse(graph: Graph) -> None:
    constants, order = constants_of(graph), {node: index for index, node in enumerate(graph.nodes)}
    for node in order:
        if node in constants or not node.users or not is_pure(node):
            continue
        if node.target is layers.normalise:
            _fold_norm(node)
        elif node.target is layers.activate:
            _fuse_activation(node)
        elif node.target in _RESCALINGS and len(node.args) == 2 and not node.kwargs:
            is_folded = _fold_rescaling(node, constants)
            if not is_folded and node.target is aten.add.Tensor:
                _fuse_sum(node, order)
