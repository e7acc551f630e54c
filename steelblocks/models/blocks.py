"""YOLO11's building blocks. Members have the names that Ultralytics' state dicts use."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from steelblocks.nn.conv import ConvBnAct, with_skip
from steelblocks.nn.repconv import RepConv
from steelblocks.ops import head_attention, upsample
from steelblocks.ops.activation import exact_silu
from steelblocks.ops.operation import needs_grad
from steelblocks.ops.pool_pyramid import pool_pyramid
from steelblocks.tracing import fx_leaf, target_opset

torch.fx.wrap("pool_pyramid")


class Bottleneck(nn.Module):
    """x + cv2(cv1(x)). With `repconv`, 3×3 convolutions are RepConv; larger ones have no such form."""

    def __init__(self, channels: int, hidden: int, kernel_size: int = 3, repconv: bool = False) -> None:
        super().__init__()
        repconv = repconv and kernel_size == 3
        self.cv1 = RepConv(channels, hidden) if repconv else ConvBnAct(channels, hidden, kernel_size)
        self.cv2 = RepConv(hidden, channels) if repconv else ConvBnAct(hidden, channels, kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        return with_skip(self.cv2, self.cv1(x), x)


class C3k(nn.Module):
    """Two half-width routes, one of them through two bottlenecks, joined by a 1×1 convolution."""

    def __init__(self, channels: int, kernel_size: int = 3, repconv: bool = False) -> None:
        super().__init__()
        half = channels // 2
        self.cv1 = ConvBnAct(channels, half)
        self.cv2 = ConvBnAct(channels, half)
        self.cv3 = ConvBnAct(2 * half, channels)
        self.m = nn.Sequential(*(Bottleneck(half, half, kernel_size, repconv) for _ in range(2)))

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class C3k2(nn.Module):
    """Splits a projection in two, runs one half through a chain of units, and joins the halves and every unit's output.

    Args:
        deep: The units are C3k, not bottlenecks.
        expansion: The width of each half, as a share of `out_channels`.
        lwga: A block for the output to go through.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        units: int = 1,
        deep: bool = False,
        expansion: float = 0.5,
        kernel_size: int = 3,
        repconv: bool = False,
        lwga: nn.Module | None = None,
    ) -> None:
        super().__init__()
        half = int(out_channels * expansion)
        self.cv1 = ConvBnAct(in_channels, 2 * half)
        self.cv2 = ConvBnAct((2 + units) * half, out_channels)
        self.m = nn.ModuleList(
            C3k(half, kernel_size, repconv) if deep else Bottleneck(half, half // 2, kernel_size, repconv)
            for _ in range(units)
        )
        self.lwga = lwga

    def forward(self, x: Tensor) -> Tensor:
        kept, routed = self.cv1(x).chunk(2, 1)
        parts = [kept, routed]
        for unit in self.m:
            parts.append(unit(parts[-1]))
        if self.lwga is None or not target_opset():
            x = self.cv2(torch.cat(parts, 1))
        else:
            with exact_silu():  # LWGA unpools to the largest of four values, however small they are
                x = self.cv2(torch.cat(parts, 1))
        return x if self.lwga is None else self.lwga(x)


class SPPF(nn.Module):
    """Joins a projection with three successive 5×5 max-pools of it."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.cv1 = ConvBnAct(in_channels, in_channels // 2)
        self.cv2 = ConvBnAct(2 * in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(pool_pyramid(self.cv1(x)))


class Attention(nn.Module):
    """x + self-attention over all positions, with a depthwise convolution of the values as position encoding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.qkv = ConvBnAct(channels, 2 * channels, activation="none")
        self.proj = ConvBnAct(channels, channels, activation="none")
        self.pe = ConvBnAct(channels, channels, 3, groups=channels, activation="none")

    def forward(self, x: Tensor) -> Tensor:
        if (node := fx_leaf(Attention, self, x)) is not None:
            return node
        attended, values = head_attention.operation(self.qkv(x))
        return with_skip(self.proj, with_skip(self.pe, values, attended), x)


class PSABlock(nn.Module):
    """An attention block, which brings its own skip, and then a two-layer MLP with a skip."""

    def __init__(self, channels: int, attention: nn.Module, outer_skip: bool = False) -> None:
        super().__init__()
        self.attn = attention
        self.ffn = nn.ModuleList(
            [ConvBnAct(channels, 2 * channels), ConvBnAct(2 * channels, channels, activation="none")]
        )
        self.outer_skip = outer_skip

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(x) if self.outer_skip else self.attn(x)
        return with_skip(self.ffn[1], self.ffn[0](x), x)


class C2PSA(nn.Module):
    """Runs half of a projection through PSA blocks, whose attention `attention(width)` builds."""

    def __init__(
        self, channels: int, units: int = 1, attention: Callable[[int], nn.Module] = Attention, outer_skip: bool = False
    ) -> None:
        super().__init__()
        half = channels // 2
        self.cv1 = ConvBnAct(channels, channels)
        self.cv2 = ConvBnAct(channels, channels)
        self.m = nn.Sequential(*(PSABlock(half, attention(half), outer_skip) for _ in range(units)))

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.cv1(x).chunk(2, 1)
        return self.cv2(torch.cat([kept, self.m(attended)], 1))


class Upsample(nn.Upsample):
    """Repeats each pixel twice, both ways. Inference keeps torch's operator, which `deploy` knows how to fold."""

    def __init__(self) -> None:
        super().__init__(scale_factor=2, mode="nearest")

    def forward(self, input: Tensor) -> Tensor:
        if (node := fx_leaf(Upsample, self, input)) is not None:
            return node
        is_ours = needs_grad(input) and (self.scale_factor, self.mode) == (2, "nearest")
        result = upsample.operation.by_kernel(input) if is_ours else None
        return super().forward(input) if result is None else result


class Concat(nn.Module):
    """[main, lateral]; with an SDEP block, [main, lateral, sdep(lateral)] or, to replace it, [main, sdep(lateral)]."""

    def __init__(self, sdep: nn.Module | None = None, replace: bool = False) -> None:
        super().__init__()
        self.sdep, self.replace = sdep, replace

    def forward(self, main: Tensor, lateral: Tensor) -> Tensor:
        parts = [main] if self.replace else [main, lateral]
        if self.sdep is not None:
            parts.append(self.sdep(lateral))
        return torch.cat(parts, 1)
