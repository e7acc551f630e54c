"""The Sobel stem: an edge branch and a texture branch, fused, weighted by channel, and halved in size."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelblocks.nn.conv import ConvBnAct, convolve, has_window
from steelblocks.nn.eca import ECA
from steelblocks.nn.norms import is_fusable, is_plain, make_norm, norm_tensors, normalise, running_of, uses_batch
from steelblocks.ops import sobel_stem
from steelblocks.ops.edges import canny, laplacian_kernels, sobel_kernels
from steelblocks.ops.operation import autocast, needs_grad
from steelblocks.ops.reformat import in_format_of
from steelblocks.tracing import is_exporting

_EDGE_MAPS = {"sobel": 2, "laplacian": 1, "learnable": 2, "canny": 1}  # for each input channel
_FUSIONS = ("concat", "add", "texture", "edges")


class EdgeBranch(nn.Module):
    """mix(SiLU(BatchNorm(edge maps of each channel)))."""

    def __init__(self, in_channels: int, out_channels: int, kind: str, stride: int) -> None:
        super().__init__()
        self.in_channels, self.kind, self.stride = in_channels, kind, stride
        maps = _EDGE_MAPS[kind] * in_channels
        self.kernels = nn.Parameter(torch.empty(maps, 1, 3, 3)) if kind == "learnable" else None
        self.bn = make_norm(maps)
        self.mix = nn.Conv2d(maps, out_channels, 1, bias=False)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.kernels is not None:
            self.kernels.copy_(sobel_kernels(self.in_channels, self.kernels))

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


def _is_bare(conv: Any, size: int, stride: int = 1) -> bool:
    """True for a convolution as the stem builds it."""
    return has_window(conv, size, stride=stride) and conv.bias is None


def _is_plain_unit(unit: Any, size: int, stride: int = 1) -> bool:
    return is_plain(unit, ConvBnAct) and unit.activation == "silu" and _is_bare(unit.conv, size, stride)


class SobelStem(nn.Module):
    """reduce(eca(fusion([edges(x), texture(x)]))), at half the image's height and width, rounded up.

    Args:
        out_channels: Even; each branch has half as many.
        edges: "sobel", "laplacian", "learnable" (started at Sobel's kernels) or "canny".
        fusion: "concat" or "add" for both branches; "texture" or "edges" for that one alone.
        eca: Whether the fused channels are weighted.
        strided: Runs both branches at stride 2, in place of the last convolution.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 16,
        edges: str = "sobel",
        fusion: str = "concat",
        eca: bool = True,
        strided: bool = False,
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
        self.edges = None if fusion == "texture" else EdgeBranch(in_channels, half, edges, stride)
        self.texture = None if fusion == "edges" else ConvBnAct(in_channels, half, 3, stride)
        self.fusion = ConvBnAct(out_channels if self.concatenates else half, out_channels)
        self.eca = ECA(out_channels) if eca else None
        self.reduce = None if strided else ConvBnAct(out_channels, out_channels, 3, 2)
        self.has_kernels = edges == "sobel" and self.concatenates and not strided  # the other variants call every child

    def _is_fusable(self: Any) -> bool:
        """True if the kernels can stand in for the children: no host has replaced, hooked or changed one."""
        if not self.has_kernels:
            return False
        edges, texture, fusion, eca = self.edges, self.texture, self.fusion, self.eca
        return (
            is_plain(edges, EdgeBranch)
            and (edges.kind, edges.stride) == ("sobel", 1)
            and _is_bare(edges.mix, 1)
            and _is_plain_unit(texture, 3)
            and _is_plain_unit(fusion, 1)
            and _is_plain_unit(self.reduce, 3, stride=2)
            and all(is_fusable(child.bn) for child in (edges, texture, fusion))
            and 2 * texture.conv.out_channels == fusion.conv.in_channels == fusion.conv.out_channels
            and fusion.conv.out_channels == self.reduce.conv.out_channels  # pruning may have changed the widths
            and (eca is None or (is_plain(eca, ECA) and eca.is_fusable()))
        )

    def _fused(self: Any, x: Tensor) -> Tensor | None:
        """The block on one operation, or None if no back end takes the call."""
        edges, texture, fusion, eca, reduce = self.edges, self.texture, self.fusion, self.eca, self.reduce
        norms, last = [edges.bn, texture.bn, fusion.bn], reduce.bn
        attention = None if eca is None else eca.conv.weight
        tensors: list[Any] = [autocast(x), edges.mix.weight, texture.conv.weight, fusion.conv.weight, attention]
        tensors += [reduce.conv.weight, *(t for norm in norms for t in norm_tensors(norm))]
        folds = is_fusable(last) and not uses_batch(last) and not needs_grad(*tensors, last.weight, last.bias)
        tensors += norm_tensors(last) if folds else [None] * 4
        eps = [norm.eps for norm in ([*norms, last] if folds else norms)]
        if sobel_stem.operation.backend(*tensors, eps=eps) == "reference":
            return None
        running = [running_of(norm, x.numel() // self.in_channels) for norm in norms]
        result = sobel_stem.operation(*tensors, eps=eps, running=running)[0]
        return result if folds else normalise([result], [last], "silu")

    def forward(self, x: Tensor) -> Tensor:
        if not is_exporting():
            if x.dim() != 4 or x.shape[1] != self.in_channels or not x.is_floating_point():
                expected = f"a floating-point N×{self.in_channels}×H×W image"
                raise ValueError(f"expected {expected}, got {x.dtype} of shape {tuple(x.shape)}")
            if self._is_fusable() and (result := self._fused(x)) is not None:
                return result
        branches = [branch(x) for branch in (self.edges, self.texture) if branch is not None]
        features = self.fusion(torch.cat(branches, 1) if self.concatenates else sum(branches[1:], branches[0]))
        if self.eca is not None:
            features = self.eca(features)
        return in_format_of(features if self.reduce is None else self.reduce(features), x)
