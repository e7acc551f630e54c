"""The Sobel stem's passes on csrc/cpu/stem*.cpp, which read a contiguous or a channels-last image as it is."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steelblocks.cpu import native
from steelblocks.cpu.tensors import empty, empty_image
from steelblocks.layout import is_channels_last
from steelblocks.ops.stem_passes import Stem


class _Passes(Stem):
    def __init__(self, image: Tensor, tensors: Sequence[Any], norms: Tensor) -> None:
        super().__init__(image, tensors, norms)
        pixels = image.float()
        interleaved = pixels.shape[1] == 3 and (pixels.stride(1), pixels.stride(3)) == (1, 3)
        if pixels.stride(3) != 1 and not interleaved:
            pixels = pixels.contiguous()
        self.common = pixels, self.texture, self.mix, norms
        self.empty_map = empty_image if is_channels_last(image) else empty

    def _parts(self, *shape: int) -> Tensor:
        """Room for the sums of each band of each image, with enough bands to load every thread about alike."""
        images, threads = len(self.image), torch.get_num_threads()
        bands = min(math.lcm(images, threads) // images, math.ceil(8 * threads / images))
        return self.norms.new_empty(images * bands, *shape, dtype=torch.float64)

    def moments(self, of_fusion: bool) -> Tensor:
        sums = self._parts(2, self.channels if of_fusion else self.hidden)
        native.stem_moments(*self.common, of_fusion, sums)
        mean, square = sums.sum(0) / (self.image.numel() // self.image.shape[1])
        return torch.stack([mean, (square - mean * mean).clamp_min(0)])

    def result(self) -> tuple[Tensor, Tensor]:
        result, pooled = self.empty_map(*self.result_shape), empty(2, len(self.image), self.channels)
        native.stem_forward(*self.common, self.attention, self.reduce, result, pooled)
        return result, pooled

    def reduction_sums(self, grad: Tensor) -> Tensor:
        sums = self._parts(9 * self.channels + 4, self.channels)
        native.stem_reduction_sums(*self.common, self.reduce, grad.float(), sums)
        return sums.unflatten(0, (len(self.image), -1)).sum(1).float()

    def branch_sums(self, grad: Tensor, gates: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor]:
        mix_sums = self._parts(self.channels + 2, self.hidden)
        patch_sums = self._parts(self.channels + 1, 9 * self.image.shape[1])
        native.stem_branch_sums(*self.common, self.reduce, grad.float(), gates, corrections, mix_sums, patch_sums)
        return mix_sums.sum(0).float(), patch_sums.sum(0).float()

    def image_gradient(self, grad: Tensor, gates: Tensor, corrections: Tensor, filters: Tensor) -> Tensor:
        result = self.empty_map(*self.image.shape).zero_()
        native.stem_image_gradient(*self.common, self.reduce, grad.float(), gates, corrections, filters, result)
        return result


forward, backward = _Passes.forward, _Passes.backward
