"""The whole Sobel stem: both branches, their fusion, ECA and the stride-2 convolution.

The tensors are the image, the five weights of `Weights`, and four for each BatchNorm: the weight, bias, mean and
variance of the edges', the texture's, the fusion's and the reduction's. A BatchNorm whose mean and variance are None
uses the batch's statistics. The reduction's is for inference, and needs its statistics; where its four tensors are
None the result is the bare convolution's, and the caller normalises it.

After the result comes a 2×channels fp32 tensor of the means and biased variances used, norm after norm.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steelblocks.layout import empty_map
from steelblocks.ops import eca
from steelblocks.ops.edges import sobel_kernels
from steelblocks.ops.norm_act import batch_norm
from steelblocks.ops.operation import Operation, needs_grad


class Weights(NamedTuple):
    """Each as its convolution keeps it."""

    edge_mix: Tensor
    texture: Tensor
    fusion: Tensor
    attention: Tensor | None
    reduce: Tensor


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    mean: Tensor | None
    variance: Tensor | None


def unpack(tensors: Sequence[Any]) -> tuple[Weights, list[Norm]]:
    """The tensors after the image, with the three or four BatchNorms that are present."""
    return Weights(*tensors[:5]), [Norm(*tensors[i : i + 4]) for i in (5, 9, 13, 17) if tensors[i] is not None]


def needs_branches(needs: Sequence[bool]) -> bool:
    """True if a gradient is needed of anything that comes before the fusion's BatchNorm."""
    image, *others = needs
    weights, (edges, texture, *_) = unpack(others)
    return any((image, weights.edge_mix, weights.texture, weights.fusion, *edges, *texture))


def result_shape(image: Tensor, weights: Weights) -> tuple[int, int, int, int]:
    n, _, height, width = image.shape
    return n, weights.reduce.shape[0], (height + 1) // 2, (width + 1) // 2


def reference(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> list[Tensor]:
    weights, norms = unpack(tensors)
    statistics: list[Tensor] = []

    def convolve(x: Tensor, weight: Tensor, stride: int = 1, groups: int = 1) -> Tensor:
        return F.conv2d(x, weight.to(x.dtype), None, stride, weight.shape[2] // 2, groups=groups)

    def activate(x: Tensor, index: int) -> Tensor:
        normalised, used = batch_norm(x, *norms[index], eps[index])
        statistics.append(used)
        return F.silu(normalised)

    channels = image.shape[1]
    edges = activate(convolve(image, sobel_kernels(channels, image), groups=channels), 0)
    branches = [convolve(edges, weights.edge_mix), activate(convolve(image, weights.texture), 1)]
    features = activate(convolve(torch.cat(branches, 1), weights.fusion), 2)
    if weights.attention is not None:
        features = eca.reference(features, weights.attention)[0]
    result = convolve(features, weights.reduce, stride=2)
    if len(norms) == 4:
        result = activate(result, 3)
    return [result, torch.cat(statistics, 1)]


def _outputs(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> list[Tensor]:
    weights, norms = unpack(tensors)
    statistics = image.new_empty(2, sum(norm.weight.shape[0] for norm in norms), dtype=torch.float32)
    return [empty_map(image, *result_shape(image, weights)), statistics]


def _refusal(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> str | None:
    norms = unpack(tensors)[1]
    if len(norms) == 4 and (norms[3].mean is None or needs_grad(image, *tensors)):
        return "the kernels take the last BatchNorm only in inference"
    return None


def _flops(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> int:
    weights, _ = unpack(tensors)
    n, channels, height, width = image.shape
    per_pixel = 18 * channels + weights.edge_mix.numel() + weights.texture.numel() + weights.fusion.numel()
    _, _, rows, columns = result_shape(image, weights)
    return 2 * n * (height * width * per_pixel + rows * columns * weights.reduce.numel())


def _by_norm(statistics: Tensor, image: Tensor, *tensors: Tensor | None) -> Sequence[Tensor]:
    return statistics.split([len(norm.weight) for norm in unpack(tensors)[1]], 1)


operation = Operation("sobel_stem", "float[] eps", reference, _outputs, _refusal, _flops, by_norm=_by_norm)
