"""LWGA's two networks on single pixels: the point gate, and the mixer that ends the block."""

import torch
from torch import Tensor, nn

from steelblocks.nn.conv import convolve, has_window
from steelblocks.nn.norms import is_fusable, make_norm, norm_tensors, normalise, running_of, uses_batch
from steelblocks.ops.lwga import pixel_mlp


class PixelMlp(nn.Module):
    """1×1 convolution, BatchNorm, GELU and a 1×1 convolution back to the input's width."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.expand = nn.Conv2d(channels, hidden, 1, bias=False)
        self.norm = make_norm(hidden)
        self.reduce = nn.Conv2d(hidden, channels, 1, bias=False)

    def _has_kernel(self, x: Tensor) -> bool:
        plain = all(has_window(conv) and conv.bias is None for conv in (self.expand, self.reduce))
        return plain and is_fusable(self.norm) and pixel_mlp.operation.backend(x) != "reference"

    def _by_modules(self, x: Tensor) -> Tensor:
        return convolve(self.reduce, normalise([convolve(self.expand, x)], [self.norm], "gelu"))

    def _by_kernel(self, parts: list[Tensor], *tail: Tensor | None, out_eps: float = 0, gated: bool = False) -> Tensor:
        norm, first = self.norm, parts[0]
        layers = pixel_mlp.Layers(self.expand.weight, *norm_tensors(norm), self.reduce.weight, *tail)
        running = [running_of(norm, first.numel() // first.shape[1])]
        return pixel_mlp.operation(*parts, *layers, eps=norm.eps, out_eps=float(out_eps), gated=gated, running=running)[
            0
        ]


class PointGate(PixelMlp):
    """x + x ⊙ σ(MLP(x))."""

    def forward(self, x: Tensor) -> Tensor:
        return self._by_kernel([x], gated=True) if self._has_kernel(x) else pixel_mlp.self_gate(x, self._by_modules(x))


class Mixer(PixelMlp):
    """skip + BatchNorm(MLP([parts]))."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__(channels, hidden)
        self.out_norm = make_norm(channels)

    def forward(self, parts: list[Tensor], skip: Tensor) -> Tensor:
        norm = self.out_norm
        if not self._has_kernel(parts[0]):
            mixed = self._by_modules(torch.cat(parts, 1))
        elif torch.is_grad_enabled() or not is_fusable(norm) or uses_batch(norm) or skip.dtype != parts[0].dtype:
            mixed = self._by_kernel(parts)
        else:
            return self._by_kernel(parts, skip, *norm_tensors(norm), out_eps=norm.eps)
        return normalise([mixed], [norm], skip=skip)
