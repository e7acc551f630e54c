"""torch's fused transformer operators, taken apart so that the rewrites see their linear layers.

Each takes its operator's arguments, and gives NotImplemented for a call that stays whole.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from steelblocks.inference.graph import aten


def _self_attention(x: Tensor, heads: int, *layers: Tensor) -> Tensor:
    qkv_weight, qkv_bias, out_weight, out_bias = layers
    qkv = F.linear(x, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.linear(F.scaled_dot_product_attention(*qkv.unbind()).transpose(1, 2).flatten(2), out_weight, out_bias)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    *_: Any,
) -> Any:
    if not query is key is value or query.is_nested or mask is not None or need_weights:
        return NotImplemented
    return _self_attention(query, heads, qkv_weight, qkv_bias, out_weight, out_bias), None


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    expand_weight: Tensor,
    expand_bias: Tensor,
    reduce_weight: Tensor,
    reduce_bias: Tensor,
    mask: Tensor | None = None,
    *_: Any,
) -> Any:
    if x.is_nested or mask is not None:
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        return _self_attention(x, heads, qkv_weight, qkv_bias, out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear(
            (F.gelu if use_gelu else F.relu)(F.linear(x, expand_weight, expand_bias)), reduce_weight, reduce_bias
        )

    norms = (first_norm_weight, first_norm_bias), (second_norm_weight, second_norm_bias)
    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], *norm, eps))
        else:
            x = F.layer_norm(x + block(x), [width], *norm, eps)
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
