"""The Sobel stem: an edge branch and a texture branch, fused, weighted by channel, and halved in size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelblocks.nn.block import Block, Device, fill_with
from steelblocks.nn.children import is_stock, read_centred, read_norm
from steelblocks.nn.conv import ConvBnAct, convolve, is_stock_unit
from steelblocks.nn.eca import ECA
from steelblocks.nn.norms import EPS, make_norm, normalise, pixels_of, running_of
from steelblocks.ops import sobel_stem
from steelblocks.ops.edges import canny, laplacian_kernels, sobel_kernels
from steelblocks.ops.operation import autocast, needs_grad
from steelblocks.ops.reformat import in_format_of
from steelblocks.tracing import fx_leaf, is_exporting

_EDGE_MAPS = {"sobel": 2, "laplacian": 1, "learnable": 2, "canny": 1}  # for each input channel
_FUSIONS = ("concat", "add", "texture", "edges")


class EdgeBranch(nn.Module):
    """mix(SiLU(BatchNorm(edge maps of each channel)))."""

    def __init__(
        self, in_channels: int, out_channels: int, kind: str, stride: int, eps: float = EPS, **factory: Any
    ) -> None:
        super().__init__()
        self.in_channels, self.kind, self.stride = in_channels, kind, stride
        maps = _EDGE_MAPS[kind] * in_channels
        self.kernels = nn.Parameter(torch.empty(maps, 1, 3, 3, **factory)) if kind == "learnable" else None
        self.bn = make_norm(maps, eps, **factory)
        self.mix = nn.Conv2d(maps, out_channels, 1, bias=False, **factory)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.kernels is not None:
            fill_with(self.kernels, sobel_kernels(self.in_channels, self.kernels))

    def _maps(self, x: Tensor) -> Tensor:
        if self.kind == "canny":
            return canny(x)[..., :: self.stride, :: self.stride]
        fixed = laplacian_kernels if self.kind == "laplacian" else sobel_kernels
        kernels = fixed(self.in_channels, x) if self.kernels is None else self.kernels
        return F.conv2d(x, kernels, None, self.stride, 1, groups=self.in_channels)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.mix, normalise([self._maps(x)], [self.bn], "silu"))

    def extra_repr(self) -> str:
        return f"kind={self.kind!r}, stride={self.stride}"


class SobelStem(Block):
    """reduce(eca(fusion([edges(x), texture(x)]))), at half the image's height and width, rounded up.

    Args:
        out_channels: Even; each branch has half as many.
        edges: "sobel", "laplacian", "learnable" (started at Sobel's kernels) or "canny".
        fusion: "concat" or "add" for both branches; "texture" or "edges" for that one alone.
        eca: Whether the fused channels are weighted.
        strided: Runs both branches at stride 2, in place of the last convolution.
        eps: Every BatchNorm's.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 16,
        edges: str = "sobel",
        fusion: str = "concat",
        eca: bool = True,
        strided: bool = False,
        *,
        eps: float = EPS,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if edges not in _EDGE_MAPS:
            raise ValueError(f"edges must be one of {', '.join(_EDGE_MAPS)}, got {edges!r}")
        if fusion not in _FUSIONS:
            raise ValueError(f"fusion must be one of {', '.join(_FUSIONS)}, got {fusion!r}")
        if in_channels < 1:
            raise ValueError(f"in_channels must be positive, got {in_channels}")
        if out_channels < 2 or out_channels % 2:
            raise ValueError(f"out_channels must be positive and even, got {out_channels}")
        self.in_channels, self.concatenates = in_channels, fusion == "concat"
        half, stride = out_channels // 2, 2 if strided else 1
        options: dict[str, Any] = {"eps": eps, "device": device, "dtype": dtype}
        self.edges = None if fusion == "texture" else EdgeBranch(in_channels, half, edges, stride, **options)
        self.texture = None if fusion == "edges" else ConvBnAct(in_channels, half, 3, stride, **options)
        self.fusion = ConvBnAct(out_channels if self.concatenates else half, out_channels, **options)
        self.eca = ECA(out_channels, device=device, dtype=dtype) if eca else None
        self.reduce = None if strided else ConvBnAct(out_channels, out_channels, 3, 2, **options)

    def _read_weights(self: Any) -> sobel_stem.Weights | None:
        """None for the variants that the operation does not define, and if a host has hooked or changed a child."""
        edges, eca, units = self.edges, self.eca, (self.texture, self.fusion, self.reduce)
        if not (self.concatenates and is_stock(edges, EdgeBranch) and (edges.kind, edges.stride) == ("sobel", 1)):
            return None
        if not all(is_stock_unit(unit, "silu") for unit in units):
            return None
        mix, texture = read_centred(edges.mix), read_centred(units[0].conv, 3)
        fusion, reduce = read_centred(units[1].conv), read_centred(units[2].conv, 3, stride=2)
        attention = eca.read_weight() if is_stock(eca, ECA) else None
        if mix is None or texture is None or fusion is None or reduce is None or (attention is None) != (eca is None):
            return None
        width = fusion.weight.shape[0]
        if not width == 2 * texture.weight.shape[0] == fusion.weight.shape[1] == reduce.weight.shape[0]:  # if pruned
            return None
        return sobel_stem.Weights(mix.weight, texture.weight, fusion.weight, attention, reduce.weight)

    def _fused(self: Any, x: Tensor, weights: sobel_stem.Weights) -> Tensor | None:
        """The block on one operation, or None if its layers must be called."""
        norms, last = [self.edges.bn, self.texture.bn, self.fusion.bn], self.reduce.bn
        tensors: list[Any] = [autocast(x), *weights]
        for norm in norms:
            if (found := read_norm(norm)) is None:
                return None
            tensors += found
        tail = None if needs_grad(*tensors) else read_norm(last)
        folds = tail is not None and tail[2] is not None and not needs_grad(*tail)
        tensors += tail if tail is not None and folds else [None] * 4
        eps = [norm.eps for norm in ([*norms, last] if folds else norms)]
        running = [running_of(norm, pixels_of(x)) for norm in norms]
        result = sobel_stem.operation.by_kernel(*tensors, eps=eps, running=running)
        return result if result is None or folds else normalise([result], [last], "silu")

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(SobelStem, self, x)) is not None:
            return node
        if not is_exporting():
            if x.dim() != 4 or x.shape[1] != self.in_channels or not x.is_floating_point():
                expected = f"a floating-point N×{self.in_channels}×H×W image"
                raise ValueError(f"expected {expected}, got {x.dtype} of shape {tuple(x.shape)}")
            if (weights := self._read_weights()) is not None and (result := self._fused(x, weights)) is not None:
                return result
        branches = [branch(x) for branch in (self.edges, self.texture) if branch is not None]
        features = self.fusion(torch.cat(branches, 1) if self.concatenates else sum(branches[1:], branches[0]))
        if self.eca is not None:
            features = self.eca(features)
        return in_format_of(features if self.reduce is None else self.reduce(features), x)
