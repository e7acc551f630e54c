"""A two-layer network on each pixel: z = reduce(activation(BatchNorm(expand(x)))), with the step that follows it.

x comes in one or more parts of one shape and dtype, which are read side by side along the channels. After the parts
come the tensors of `Layers`. The result has x's shape and is one of:

    x + x ⊙ σ(z)            if `gated`, which takes one part
    skip + BatchNorm(z)     if there is a skip; this norm uses the given statistics
    z                       otherwise

The activation is "gelu" or "relu".
The 2×hidden mean and biased variance that the inner norm used follow the result. The hidden map is never saved.
On batch statistics, Triton's gate adds z for its backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops.activation import ACTIVATIONS
from steelblocks.ops.norm_act import batch_norm
from steelblocks.ops.operation import Operation, needs_grad


class Layers(NamedTuple):
    expand: Tensor  # hidden×C×1×1
    weight: Tensor
    bias: Tensor
    mean: Tensor | None  # None for the batch's
    variance: Tensor | None
    reduce: Tensor  # C×hidden×1×1
    skip: Any = None
    out_weight: Any = None
    out_bias: Any = None
    out_mean: Any = None
    out_variance: Any = None


def parts_and_layers(tensors: Sequence[Any]) -> tuple[Sequence[Tensor], Layers]:
    count = len(tensors) - len(Layers._fields)
    return tensors[:count], Layers(*tensors[count:])


def self_gate(x: Tensor, logits: Tensor) -> Tensor:
    return x + x * logits.sigmoid()


def reference(*tensors: Tensor | None, eps: float, out_eps: float, gated: bool, activation: str) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    x = torch.cat(list(parts), 1)
    hidden, statistics = batch_norm(F.conv2d(x, layers.expand.to(x.dtype)), *layers[1:5], eps)
    result = F.conv2d(ACTIVATIONS[activation](hidden), layers.reduce.to(x.dtype))
    if gated:
        result = self_gate(x, result)
    elif layers.skip is not None:
        result = layers.skip + batch_norm(result, *layers[7:11], out_eps)[0]
    return [result.to(x.dtype), statistics]


def _outputs(*tensors: Tensor | None, **_: Any) -> list[Tensor]:
    parts, layers = parts_and_layers(tensors)
    first, (hidden, channels) = parts[0], layers.expand.shape[:2]
    result = empty_map(first, first.shape[0], channels, *first.shape[2:])
    return [result, first.new_empty(2, hidden, dtype=torch.float32)]


def _refusal(*tensors: Tensor | None, **_: Any) -> str | None:
    if needs_grad(*tensors) and parts_and_layers(tensors)[1].skip is not None:
        return "the kernels have no backward pass for the outer norm, which would need z saved"
    return None


def _flops(*tensors: Tensor | None, **_: Any) -> int:
    parts, layers = parts_and_layers(tensors)
    return 4 * len(parts) * parts[0].numel() * layers.expand.shape[0]


operation = Operation(
    "pixel_mlp", "float eps, float out_eps, bool gated, str activation", reference, _outputs, _refusal, _flops
)
