"""Re-parameterised convolution: three branches in training, one convolution after merging."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelblocks.nn.conv import ConvBnAct, convolve
from steelblocks.nn.norms import make_norm, normalise, scale_and_shift


class RepConv(nn.Module):
    """SiLU(BN(3×3 convolution) + BN(1×1 convolution) + BN(x)) + skip.

    The third branch exists when the channel count is kept and the stride is 1.
    """

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.dense = ConvBnAct(in_channels, out_channels, 3, stride, dilation, groups, activation="none")
        self.point = ConvBnAct(in_channels, out_channels, 1, stride, groups=groups, activation="none")
        self.identity = make_norm(out_channels) if in_channels == out_channels and stride == 1 else None
        self.merged: nn.Module | None = None

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if self.merged is not None:
            return convolve(self.merged, x, "silu", skip)
        inputs, norms = [convolve(self.dense.conv, x), convolve(self.point.conv, x), x], self.norms()
        return normalise(inputs[: len(norms)], norms, "silu", skip)

    def norms(self) -> list[nn.Module]:
        """The BatchNorm of each branch that is still there."""
        if self.merged is not None:
            return []
        return [norm for norm in (self.dense.bn, self.point.bn, self.identity) if norm is not None]

    @torch.no_grad()
    def reparameterize(self) -> None:
        """Replaces the branches by the one convolution that they equal in evaluation mode. Idempotent."""
        if self.merged is not None:
            return
        conv: Any = self.dense.conv
        branches = [(conv.weight, self.dense.bn), (F.pad(self.point.conv.weight, (1, 1, 1, 1)), self.point.bn)]
        if self.identity is not None:
            branches.append((nn.init.dirac_(torch.empty_like(conv.weight), conv.groups), self.identity))
        folds = [(weight, *scale_and_shift(norm)) for weight, norm in branches]
        geometry = (conv.in_channels, conv.out_channels, 3, conv.stride, conv.padding, conv.dilation, conv.groups)
        merged = nn.Conv2d(*geometry, device="meta")
        weight = torch.stack([weight * scale[:, None, None, None] for weight, scale, _ in folds]).sum(0)
        bias = torch.stack([shift for _, _, shift in folds]).sum(0)
        merged.weight = nn.Parameter(torch.empty_like(conv.weight).copy_(weight), conv.weight.requires_grad)
        merged.bias = nn.Parameter(bias.to(conv.weight.dtype), conv.weight.requires_grad)
        del self.dense, self.point, self.identity
        self.merged = merged.train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if f"{prefix}merged.weight" in state_dict:
            self.reparameterize()
        super()._load_from_state_dict(state_dict, prefix, *args)
