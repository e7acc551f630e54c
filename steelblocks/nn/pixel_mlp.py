"""LWGA's two networks on single pixels: the point gate, and the mixer that ends the block."""

from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.nn.children import read_centred, read_norm
from steelblocks.nn.conv import convolve
from steelblocks.nn.norms import EPS, make_norm, normalise, pixels_of, running_of
from steelblocks.ops.lwga import pixel_mlp
from steelblocks.ops.operation import needs_grad


class PixelMlp(nn.Module):
    """1×1 convolution, BatchNorm, activation and a 1×1 convolution back to the input's width."""

    activation = "gelu"  # for a pickled block that names none

    def __init__(self, channels: int, hidden: int, activation: str, eps: float = EPS, **factory: Any) -> None:
        super().__init__()
        self.activation = activation
        self.expand = nn.Conv2d(channels, hidden, 1, bias=False, **factory)
        self.norm = make_norm(hidden, eps, **factory)
        self.reduce = nn.Conv2d(hidden, channels, 1, bias=False, **factory)

    def _in_steps(self, x: Tensor) -> Tensor:
        return convolve(self.reduce, normalise([convolve(self.expand, x)], [self.norm], self.activation))

    def _fused(
        self, parts: list[Tensor], *tail: Tensor | None, out_eps: float = 0, gated: bool = False
    ) -> Tensor | None:
        """None unless one operation stands in for the three layers."""
        norm = self.norm
        expand, tensors, reduce = read_centred(self.expand), read_norm(norm), read_centred(self.reduce)
        if expand is None or tensors is None or reduce is None:
            return None
        layers = pixel_mlp.Layers(expand.weight, *tensors, reduce.weight, *tail)
        running = [running_of(norm, pixels_of(parts[0]))]
        return pixel_mlp.operation.by_kernel(
            *parts,
            *layers,
            eps=norm.eps,
            out_eps=float(out_eps),
            gated=gated,
            activation=self.activation,
            running=running,
        )


class PointGate(PixelMlp):
    """x + x ⊙ σ(MLP(x))."""

    def forward(self, x: Tensor) -> Tensor:
        result = self._fused([x], gated=True)
        return pixel_mlp.self_gate(x, self._in_steps(x)) if result is None else result


class Mixer(PixelMlp):
    """skip + BatchNorm(MLP([parts]))."""

    def __init__(self, channels: int, hidden: int, activation: str, eps: float = EPS, **factory: Any) -> None:
        super().__init__(channels, hidden, activation, eps, **factory)
        self.out_norm = make_norm(channels, eps, **factory)

    def forward(self, parts: list[Tensor], skip: Tensor) -> Tensor:
        norm = self.out_norm
        tensors = None if needs_grad(skip, *parts) or skip.dtype != parts[0].dtype else read_norm(norm)
        if tensors is not None and tensors[2] is not None:  # in inference, the norm and the skip are fused too
            result = self._fused(parts, skip, *tensors, out_eps=norm.eps)
            if result is not None:
                return result
        if (mixed := self._fused(parts)) is not None:
            return normalise([mixed], [norm], skip=skip)
        return normalise([self._in_steps(torch.cat(parts, 1))], [norm], skip=skip)
