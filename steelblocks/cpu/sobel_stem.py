"""The Sobel stem as passes over the image on csrc/cpu/sobel_stem, and the small algebra between them.

Nothing at full resolution is saved: every pass works the features out again from the image. A BatchNorm on batch
statistics needs sums over the whole batch before anything can go through it, either way, and those set the number of
passes: up to three forward, and two backward, with a third for the image's gradient.

The "hidden" channels are the Sobel maps followed by the texture's. The edge branch's 1×1 convolution is merged into
the fusion's, which gives one matrix, `mix`, from the hidden channels to the fused ones.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.eca import through_gates
from steelblocks.cpu.tensors import empty, empty_image, readable
from steelblocks.layout import is_channels_last
from steelblocks.ops.edges import sobel_kernels
from steelblocks.ops.sobel_stem import Norm, needs_branches, result_shape, unpack

_STATISTICS, _EPS = slice(2, 4), 4  # rows of `Stem.norms`


class StemWeights(NamedTuple):
    texture: Tensor
    mix: Tensor
    reduce: Tensor
    norms: Tensor
    in_bfloat16: bool


def _product(a: Tensor, b: Tensor) -> Tensor:
    """A small matrix product that autocast and TF32 leave alone."""
    return (a[:, :, None] * b).sum(1)


def _table(norms: Sequence[Norm], eps: Sequence[float]) -> Tensor:
    """Statistics that are still to come from the batch get a placeholder."""
    rows = [norm.weight if norm[row] is None else norm[row] for row in range(4) for norm in norms]
    values = torch.cat(rows).view(4, -1)  # type: ignore[arg-type]
    table = values.new_full((5, values.shape[1]), eps[0], dtype=torch.float32)
    table[:_EPS] = values
    start = 0
    for norm, value in zip(norms, eps, strict=False):
        if value != eps[0]:
            table[_EPS, start : start + len(norm.weight)] = value
        start += len(norm.weight)
    return table


class Stem:
    """One call's arguments. `texture`, `mix`, `attention` and `reduce` are contiguous fp32.

    `norms` has a column for each BatchNorm channel, norm after norm, and rows of weight, bias, mean, variance and eps.
    `gates`, 2×N×C, turns the gated features' gradient into the features': a factor, then a term. `grad_means` has the
    columns of `norms`, and holds what a BatchNorm on batch statistics takes from its output's gradient g: the mean of
    g times the normalised input, then the mean of g.
    """

    def __init__(self, image: Tensor, tensors: Sequence[Any], norms: Tensor, dtype: torch.dtype | None = None) -> None:
        self.image, self.norms = image, norms
        self.weights, self.given_norms = unpack(tensors)
        self.texture, self.reduce = self.weights.texture.float().contiguous(), self.weights.reduce.float().contiguous()
        self.attention = None if self.weights.attention is None else self.weights.attention.float().contiguous()
        self.edge_mix = self.weights.edge_mix.float().flatten(1)
        self.from_edges, self.from_texture = self.weights.fusion.float().flatten(1).chunk(2, 1)
        self.mix = torch.cat([_product(self.from_edges, self.edge_mix), self.from_texture], 1)
        self.channels, self.hidden = self.mix.shape
        self.edges = 2 * image.shape[1]
        self.result_shape = result_shape(image, self.weights)
        pixels = readable(image)
        self.dtype = dtype or pixels.dtype
        interleaved = pixels.shape[1] == 3 and (pixels.stride(1), pixels.stride(3)) == (1, 3)
        if pixels.stride(3) != 1 and not interleaved:
            pixels = pixels.contiguous()
        self.pixels, self.packed = (
            pixels,
            StemWeights(self.texture, self.mix, self.reduce, norms, self.dtype is torch.bfloat16),
        )

    def _empty_map(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        n, channels, height, width = shape
        return (empty_image if is_channels_last(self.image) else empty)(n, channels, height, width, dtype=dtype)

    def _parts(self, *shape: int) -> Tensor:
        """Room for the sums of each band of each image, with enough bands to load every thread about alike."""
        images, threads = len(self.image), torch.get_num_threads()
        bands = min(math.lcm(images, threads) // images, math.ceil(8 * threads / images))
        return self.norms.new_empty(images * bands, *shape, dtype=torch.float64)

    def moments(self, of_fusion: bool) -> Tensor:
        """The mean and the biased variance of the hidden channels, or the fused ones, before their BatchNorms."""
        sums = self._parts(2, self.channels if of_fusion else self.hidden)
        native.stem_moments(image=self.pixels, weights=self.packed, of_fusion=of_fusion, sums=sums)
        mean, square = sums.sum(0) / (self.image.numel() // self.image.shape[1])
        return torch.stack([mean, (square - mean * mean).clamp_min(0)])

    def result(self) -> tuple[Tensor, Tensor]:
        """The operation's result, and 2×N×C of the features' means and gates. Without ECA the gates are 1."""
        result, pooled = self._empty_map(self.result_shape, self.dtype), empty(2, len(self.image), self.channels)
        native.stem_forward(
            image=self.pixels, weights=self.packed, attention=self.attention, result=result, pooled=pooled
        )
        return result, pooled

    def reduction_sums(self, grad: Tensor) -> Tensor:
        """N×(9·C + 4)×C. First the stride-2 filter's gradient as if every gate were 1, by tap, output and input.

        Then Σ d·s·u, Σ d·s, Σ s·u and Σ s, where d is the gated features' gradient, u the normalised fusion, and s the
        derivative of SiLU there.
        """
        sums = self._parts(9 * self.channels + 4, self.channels)
        native.stem_reduction_sums(image=self.pixels, weights=self.packed, grad_output=readable(grad), sums=sums)
        return sums.unflatten(0, (len(self.image), -1)).sum(1).float()

    def branch_sums(self, grad: Tensor, gates: Tensor, grad_means: Tensor) -> tuple[Tensor, Tensor]:
        """With g the gradient of the branches' BatchNorms, t their normalised input and p the image's 3×3 patches:

        (C + 2)×hidden, of the gradient of `mix`, Σ g·t and Σ g; and (C + 1)×taps, of Σ g·p and Σ t·p for the texture's
        channels, and Σ p.
        """
        mix_sums = self._parts(self.channels + 2, self.hidden)
        patch_sums = self._parts(self.channels + 1, 9 * self.image.shape[1])
        native.stem_branch_sums(
            image=self.pixels,
            weights=self.packed,
            grad_output=readable(grad),
            gates=gates,
            grad_means=grad_means,
            mix_sums=mix_sums,
            patch_sums=patch_sums,
        )
        return mix_sums.sum(0).float(), patch_sums.sum(0).float()

    def image_gradient(self, grad: Tensor, gates: Tensor, grad_means: Tensor, filters: Tensor) -> Tensor:
        """`filters` gives the hidden channels from the image: hidden×in_channels×3×3."""
        result = self._empty_map(self.image.shape, torch.float32).zero_()
        native.stem_image_grad(
            image=self.pixels,
            weights=self.packed,
            grad_output=readable(grad),
            gates=gates,
            grad_means=grad_means,
            filters=filters,
            grad_image=result,
        )
        return result

    def _columns(self) -> list[slice]:
        bounds = [0, self.edges, self.hidden, self.hidden + self.channels]
        return [slice(*pair) for pair in itertools.pairwise(bounds)]

    def _filters(self) -> Tensor:
        channels = self.image.shape[1]
        own_channel = torch.eye(channels, dtype=torch.float32, device=self.image.device).repeat_interleave(2, 0)
        return torch.cat([sobel_kernels(channels, self.texture) * own_channel[:, :, None, None], self.texture])

    @classmethod
    def forward(
        cls, image: Tensor, *tensors: Tensor | None, eps: Sequence[float], dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """`dtype`, fp32 or bf16, is that of the products and the result, where it is not to be the image's."""
        norms = _table(unpack(tensors)[1], eps)
        stem = cls(image, tensors, norms, dtype)
        *branches, fusion = stem._columns()
        from_batch = [own for own, norm in zip(branches, stem.given_norms, strict=False) if norm.mean is None]
        if from_batch:
            columns = slice(from_batch[0].start, from_batch[-1].stop)
            norms[_STATISTICS, columns] = stem.moments(of_fusion=False)[:, columns]
        if stem.given_norms[2].mean is None:
            norms[_STATISTICS, fusion] = stem.moments(of_fusion=True)
        result, pooled = stem.result()
        return [result, norms[_STATISTICS].clone(), norms, pooled]

    @classmethod
    def backward(
        cls, grad: Tensor, extras: Sequence[Tensor], needs: Sequence[bool], image: Tensor, *tensors: Any, eps: Any
    ) -> list[Tensor | None]:
        _, norms, pooled = extras
        stem = cls(image, tensors, norms)
        grads = stem._gradients(grad, pooled, needs)
        return [g if need else None for g, need in itertools.zip_longest(grads, needs)]

    def _gradients(self, grad: Tensor, pooled: Tensor, needs: Sequence[bool]) -> list[Tensor | None]:
        n, _, height, width = self.image.shape
        channels, half, count = self.channels, self.channels // 2, n * height * width
        edges, texture, fusion = self._columns()
        grad_means = self.norms.new_zeros(2, self.norms.shape[1])

        def norm_grads(index: int, columns: slice, sums: Tensor) -> list[Tensor | None]:
            if self.given_norms[index].mean is None:
                grad_means[:, columns] = sums / count
            return [*sums, None, None]

        sums = self.reduction_sums(grad)
        (_, factors), (needs_image, *_) = pooled, needs
        ungated = sums[:, : 9 * channels].unflatten(1, (9, channels))
        reduce_grad = (ungated * factors[:, None, None]).sum(0).permute(1, 2, 0).unflatten(2, (3, 3))
        if self.attention is None:
            offsets, attention_grad = torch.zeros_like(factors), None
        else:
            gate_grad = (ungated * self.reduce.flatten(2).permute(2, 0, 1)).sum((1, 2))
            offsets, attention_grad = through_gates(gate_grad, pooled, self.attention, height * width)
        gates = torch.stack([factors, offsets])
        norm_sums = sums[:, 9 * channels :].unflatten(1, (2, 2))
        fusion_norm = norm_grads(2, fusion, (norm_sums * gates.transpose(0, 1)[:, :, None]).sum((0, 1)))
        if not needs_branches(needs):
            return [None] * 4 + [attention_grad, reduce_grad] + [None] * 8 + fusion_norm

        mix_sums, patch_sums = self.branch_sums(grad, gates, grad_means)
        edge_norm = norm_grads(0, edges, mix_sums[channels:, edges])
        texture_norm = norm_grads(1, texture, mix_sums[channels:, texture])
        mix_grad = mix_sums[:channels]
        edge_mix_grad = _product(self.from_edges.t(), mix_grad[:, edges])[:, :, None, None]
        fusion_grad = torch.cat([_product(mix_grad[:, edges], self.edge_mix.t()), mix_grad[:, texture]], 1)
        # BatchNorm's backward pass is linear, so it can follow the sums over the patches.
        weight, _, _, variance, eps = self.norms[:, texture, None]
        mean_product, mean_grad = grad_means[:, texture, None]
        texture_grad = patch_sums[:half] - mean_product * patch_sums[half:channels] - mean_grad * patch_sums[channels]
        texture_grad = (texture_grad * (weight * (variance + eps).rsqrt())).view(self.texture.shape)
        image_grad = self.image_gradient(grad, gates, grad_means, self._filters()) if needs_image else None
        weight_grads = [edge_mix_grad, texture_grad, fusion_grad[:, :, None, None], attention_grad, reduce_grad]
        return [image_grad, *weight_grads, *edge_norm, *texture_norm, *fusion_norm]


def saved(image: Tensor, *tensors: Tensor | None, eps: Sequence[float]) -> list[Tensor]:
    """The table of `Stem.norms`, and ECA's means and gates."""
    weights, norms = unpack(tensors)
    shapes = (5, sum(norm.weight.shape[0] for norm in norms)), (2, *result_shape(image, weights)[:2])
    return [image.new_empty(shape, dtype=torch.float32) for shape in shapes]


forward, backward = Stem.forward, Stem.backward
