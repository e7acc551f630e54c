"""The whole LWGA block in inference, as one call. Its kernels take fp32 on the CPU, and have no backward pass.

After x come the layers' tensors in this order. A convolution is its weight and bias, a norm is its weight, bias, mean
and variance, and an MLP is its first weight, its norm and its second weight. `eps` has one value for each norm.

    the point MLP; the output MLP and the norm after it; the local convolution and norm; the strips and their norm;
    the context's norm; the context's convolutions, in the order in which they run
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.conv import takes_fp32
from steelblocks.ops.lwga import attention, pixel_mlp, pool, selective_kernel, strip_gate, unpool
from steelblocks.ops.norm_act import batch_norm
from steelblocks.ops.operation import Operation, needs_grad

MODES = ("conv", "pooled", "full")
_BEFORE_CONTEXT = 31  # tensors


def reference(x: Tensor, *tensors: Any, mode: str, eps: Sequence[float]) -> list[Tensor]:
    remaining = iter(tensors)
    point, mixer, outer, local, local_norm, strips, norm = [list(islice(remaining, n)) for n in (6, 6, 4, 2, 4, 5, 4)]

    def attended(x: Tensor) -> Tensor:
        in_weight, in_bias, out_weight, out_bias = remaining
        return F.conv2d(attention.reference(F.conv2d(x, in_weight, in_bias))[0], out_weight, out_bias)

    def normalised(x: Tensor, layer: Sequence[Any], eps: float) -> Tensor:
        return batch_norm(x, layer[0], layer[1], layer[2], layer[3], eps)[0]

    x1, x2, x3, x4 = x.chunk(4, 1)
    if mode == "conv":
        context = normalised(selective_kernel.reference(x4, *remaining)[0], norm, eps[5])
    elif mode == "pooled":
        context = unpool.reference(x4, normalised(attended(pool.reference(x4)[0]), norm, eps[5]))[0]
    else:
        context = normalised(x4 + attended(x4), norm, eps[5])
    parts = (
        pixel_mlp.reference(x1, *pixel_mlp.Layers(*point), eps=eps[0], out_eps=0, gated=True)[0],
        F.gelu(normalised(F.conv2d(x2, local[0], local[1], padding=1), local_norm, eps[3])),
        strip_gate.reference(x3, *strips, eps=eps[4])[0],
        context,
    )
    return pixel_mlp.reference(*parts, *mixer, x, *outer, eps=eps[1], out_eps=eps[2], gated=False)[:1]


def _supports(backend: str, *tensors: Tensor | None, **_: Any) -> bool:
    return takes_fp32(*tensors) and not needs_grad(*tensors)


def _flops(x: Tensor, *tensors: Any, mode: str, eps: Sequence[float]) -> int:
    n, channels, height, width = x.shape
    coarse = strip_gate.coarse_size(height) * strip_gate.coarse_size(width)
    reached = height * width if mode == "full" else pool.pooled_size(height) * pool.pooled_size(width)
    weights = [t for t in tensors[:_BEFORE_CONTEXT] if t is not None and t.dim() > 1]
    products = sum(weight.numel() * (height * width if weight.dim() == 4 else coarse) for weight in weights)
    products += reached * sum(weight.numel() for weight in tensors[_BEFORE_CONTEXT::2])
    return 2 * n * (products + (0 if mode == "conv" else reached**2 * channels // 2))


operation = Operation(
    "lwga", "str mode, float[] eps", reference, lambda x, *_, **__: [empty_map(x, *x.shape)], _supports, _flops
)
