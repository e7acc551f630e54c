"""Lets a 1×1 convolution read the parts of a concatenation where they lie, and a part before it is enlarged."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from steelblocks.inference import layers
from steelblocks.inference.graph import arguments_of, aten, is_pure, packet_of, value_of


class Part(NamedTuple):
    node: Node
    scale: int = 1  # each pixel is repeated this often, both ways


def is_join(node: Node) -> bool:
    """True for a concatenation of maps along their channels."""
    if packet_of(node) is not aten.cat or not is_pure(node):
        return False
    named, value = arguments_of(node), value_of(node)
    parts = map(value_of, named["tensors"])
    return (
        len(value.shape) == 4
        and named["dim"] % 4 == 1
        and all(part.dtype == value.dtype and part.shape.numel() for part in parts)
    )


def _before_upsampling(node: Any) -> Part:
    if packet_of(node) is aten.upsample_nearest2d and is_pure(node):
        source, named = node.args[0], arguments_of(node)
        (height, width), size = value_of(source).shape[2:], value_of(node).shape[2:]
        scale = size[0] // height
        factors = named.get("scale_factors") or (named.get("scales_h"), named.get("scales_w"))
        if size == (height * scale, width * scale) and set(factors) <= {None, scale}:
            return Part(source, scale)
    return Part(node)


def _whole_of(pieces: list[Any]) -> Node | None:
    """The map whose split along the channels the pieces start with, all of it and in order."""
    split = pieces[0].args[0] if pieces[0].target is operator.getitem else None
    if packet_of(split) not in (aten.split, aten.split_with_sizes) or not is_pure(split):  # type: ignore[arg-type]
        return None
    whole, channels = arguments_of(split)["self"], 0
    for index, piece in enumerate(pieces):
        if piece.target is not operator.getitem or piece.args != (split, index) or arguments_of(split)["dim"] % 4 != 1:
            break
        channels += value_of(piece).shape[1]
        if channels == value_of(whole).shape[1]:
            del pieces[: index + 1]
            return whole
    return None


def parts_of(join: Any) -> list[Part]:
    pieces, parts = list(join.args[0]), []
    while pieces:
        parts.append(_before_upsampling(_whole_of(pieces) or pieces.pop(0)))
    return parts


def words_for(parts: list[Part]) -> list[str]:
    """What a layer that reads these parts has taken in."""
    return ["upsampling", "concatenation"] if any(part.scale > 1 for part in parts) else ["concatenation"]


def obstacle(join: Node) -> str:
    """Why a concatenation must be made, or an empty string."""
    for reader in join.users:
        if reader.target is not layers.convolve or reader.kwargs["geometry"] != layers.POINTWISE:
            return "it is read by something other than a dense 1×1 convolution"
        if reader.kwargs.get("skip") is not None:
            return "the convolution that reads it adds a skip"
    return ""
