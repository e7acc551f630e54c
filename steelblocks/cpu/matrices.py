"""torch's operators on fp32 tensors of up to four dimensions that a deployed model runs sooner on our kernels."""

from collections.abc import Sequence

from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty


def _batched(x: Tensor, batch: Sequence[int]) -> Tensor:
    x = x if x.stride(-1) else x.contiguous()
    return x.expand(*[1] * (2 - len(batch)), *batch, *x.shape[-2:])


def product(left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
    """`torch.matmul`, whose result has this shape."""
    result, batch = empty(*shape), shape[:-2]
    native.matrix_products(left=_batched(left, batch), right=_batched(right, batch), result=_batched(result, batch))
    return result


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """`scaled_dot_product_attention` without a mask. In memory, a position's heads lie side by side."""
    n, heads, positions, _ = query.shape
    result = empty(n, positions, heads, value.shape[3]).transpose(1, 2)
    native.attend(query=_batched(query, (n, heads)), key=key, value=value, result=result, scale=scale)
    return result


def concatenation(parts: Sequence[Tensor], dim: int, shape: Sequence[int]) -> Tensor:
    """`torch.cat` of three-dimensional parts. torch's own copies a transposed part one value at a time."""
    result = empty(*shape)
    for part, target in zip(parts, result.split([part.shape[dim] for part in parts], dim), strict=True):
        native.reformat(source=part[..., None], destination=target[..., None])
    return result
