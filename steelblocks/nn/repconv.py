"""Re-parameterised convolution: three branches in training, one convolution after merging."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelblocks.nn.conv import ConvBnAct, convolve, is_ordinary, via_channels_last
from steelblocks.nn.norms import is_foldable, is_plain, make_norm, normalise, terms_of
from steelblocks.ops.conv import add_epilogue
from steelblocks.ops.folding import Filters, fold


def _is_bare(branch: Any) -> bool:
    """True if a branch is only its convolution and its norm, so that they may be used without calling it."""
    return is_plain(branch, ConvBnAct) and branch.activation == "none"


class RepConv(nn.Module):
    """SiLU(BN(3×3 convolution) + BN(1×1 convolution) + BN(x)) + skip.

    The third branch exists when the channel count is kept and the stride is 1.
    """

    takes_skip = True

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
        return via_channels_last(self._run_branches, x, skip)

    def _run_branches(self, x: Tensor, skip: Tensor | None) -> Tensor:
        dense, point, identity = self.dense, self.point, self.identity
        if not (_is_bare(dense) and _is_bare(point)):
            total = dense(x) + point(x)
            return add_epilogue(total if identity is None else total + identity(x), "silu", skip)
        inputs, norms = [convolve(dense.conv, x), convolve(point.conv, x)], [dense.bn, point.bn]
        if identity is not None:
            inputs.append(x)
            norms.append(identity)
        return normalise(inputs, norms, "silu", skip)

    def can_merge(self) -> bool:
        """False once merged, and if a host has hooked or changed a branch so that one convolution cannot equal them."""
        if self.merged is not None or not (self.identity is None or is_foldable(self.identity)):
            return False
        if not all(
            _is_bare(unit) and is_ordinary(unit.conv) and is_foldable(unit.bn) for unit in (self.dense, self.point)
        ):
            return False
        conv, point = self.dense.conv, self.point.conv
        centred = (conv.weight.shape[2:], conv.padding, point.weight.shape[2:], point.padding) == (
            (3, 3),
            conv.dilation,
            (1, 1),
            (0, 0),
        )
        return centred and (conv.stride, conv.groups) == (point.stride, point.groups)

    def reparameterize(self) -> None:
        """Replaces the branches by the one convolution that they equal in evaluation mode. Idempotent."""
        was_training = any(
            isinstance(norm, nn.BatchNorm2d | nn.SyncBatchNorm) and norm.training for norm in self.modules()
        )
        self._merge()
        if was_training:
            warnings.warn("RepConv was merged in training mode; it now gives its evaluation-mode output", stacklevel=2)

    @torch.no_grad()
    def _merge(self) -> None:
        if self.merged is not None:
            return
        if not self.can_merge():
            raise ValueError("RepConv cannot merge: a branch is hooked, replaced, or without running statistics")
        conv: Any = self.dense.conv
        point: Any = self.point.conv
        folds = [
            fold(Filters(conv.weight, conv.bias), terms_of(self.dense.bn)),
            fold(Filters(F.pad(point.weight, (1,) * 4), point.bias), terms_of(self.point.bn)),
        ]
        if self.identity is not None:
            identity = Filters(nn.init.dirac_(torch.empty_like(conv.weight), conv.groups), None)
            folds.append(fold(identity, terms_of(self.identity)))
        geometry = (conv.in_channels, conv.out_channels, 3, conv.stride, conv.padding, conv.dilation, conv.groups)
        merged = nn.Conv2d(*geometry, device="meta")
        weight, bias = (torch.stack(terms).sum(0) for terms in zip(*folds, strict=True))
        merged.weight = nn.Parameter(torch.empty_like(conv.weight).copy_(weight), conv.weight.requires_grad)
        merged.bias = nn.Parameter(bias.to(conv.weight.dtype), conv.weight.requires_grad)
        del self.dense, self.point, self.identity
        self.merged = merged.train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if f"{prefix}merged.weight" in state_dict:
            self._merge()
        super()._load_from_state_dict(state_dict, prefix, *args)


def merge_repconvs(model: nn.Module) -> None:
    """For inference. A block that a host has changed keeps its branches, and so its output."""
    for block in list(model.modules()):
        if (
            isinstance(block, RepConv)
            and type(block).forward is RepConv.forward
            and "forward" not in vars(block)
            and block.can_merge()
        ):
            block._merge()
