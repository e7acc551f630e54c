"""Re-parameterised convolution: three branches in training, one convolution after merging."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steelblocks.nn.block import Block, Device
from steelblocks.nn.children import is_stock, read_conv
from steelblocks.nn.conv import ConvBnAct, checked_activation, convolve, is_stock_unit
from steelblocks.nn.norms import EPS, make_norm, normalise
from steelblocks.ops.conv import add_epilogue
from steelblocks.ops.folding import Filters, Terms, fold
from steelblocks.ops.reformat import via_channels_last
from steelblocks.tracing import fx_leaf


def _terms(norm: Any) -> Terms | None:
    """What a BatchNorm does in evaluation mode, or None if it cannot be folded."""
    if not (is_stock(norm, nn.BatchNorm2d) or is_stock(norm, nn.SyncBatchNorm)) or norm.running_var is None:
        return None
    return Terms(norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.eps)


class RepConv(Block):
    """activation(BN(3×3 convolution) + BN(1×1 convolution) + BN(x)) + skip.

    Args:
        activation: Any of `ConvBnAct`'s.
        identity: Whether to have the third branch, where it can exist: the channel count is kept and the stride is 1.
        eps: Every BatchNorm's.
    """

    takes_skip = True
    activation = "silu"  # for a pickled block that names none

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        activation: str = "silu",
        identity: bool = True,
        *,
        eps: float = EPS,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation = checked_activation(activation)
        options: dict[str, Any] = {"eps": eps, "device": device, "dtype": dtype}
        self.dense = ConvBnAct(in_channels, out_channels, 3, stride, dilation, groups, "none", **options)
        self.point = ConvBnAct(in_channels, out_channels, 1, stride, groups=groups, activation="none", **options)
        has_identity = identity and in_channels == out_channels and stride == 1
        self.identity = make_norm(out_channels, **options) if has_identity else None
        self.merged: nn.Module | None = None

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if (node := fx_leaf(RepConv, self, x, skip)) is not None:
            return node
        if self.merged is not None:
            return convolve(self.merged, x, self.activation, skip)
        return via_channels_last(self._run_branches, x, skip)

    def _run_branches(self, x: Tensor, skip: Tensor | None) -> Tensor:
        dense, point, identity = self.dense, self.point, self.identity
        if not (is_stock_unit(dense, "none") and is_stock_unit(point, "none")):
            total = dense(x) + point(x)
            return add_epilogue(total if identity is None else total + identity(x), self.activation, skip)
        inputs, norms = [convolve(dense.conv, x), convolve(point.conv, x)], [dense.bn, point.bn]
        if identity is not None:
            inputs.append(x)
            norms.append(identity)
        return normalise(inputs, norms, self.activation, skip)

    def _read_branches(self) -> list[tuple[Filters, Any]] | None:
        """Each as 3×3 filters and its norm's terms, or None if a host has changed one so that they cannot be added."""
        if not (is_stock_unit(self.dense, "none") and is_stock_unit(self.point, "none")):
            return None
        dense, point = read_conv(self.dense.conv), read_conv(self.point.conv)
        if dense is None or point is None or (dense.stride, dense.groups) != (point.stride, point.groups):
            return None
        sizes = dense.weight.shape[2:], point.weight.shape[2:]
        if sizes != ((3, 3), (1, 1)) or dense.padding != dense.dilation or any(point.padding):
            return None
        branches = [
            (Filters(dense.weight, dense.bias), _terms(self.dense.bn)),
            (Filters(F.pad(point.weight, (1,) * 4), point.bias), _terms(self.point.bn)),
        ]
        if self.identity is not None:
            identity = nn.init.dirac_(torch.empty_like(dense.weight), dense.groups)
            branches.append((Filters(identity, None), _terms(self.identity)))
        return branches if all(terms for _, terms in branches) else None

    def can_merge(self) -> bool:
        """False once merged, and if a host has hooked or changed a branch so that one convolution cannot equal them."""
        return self.merged is None and self._read_branches() is not None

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
        if (branches := self._read_branches()) is None:
            raise ValueError("RepConv cannot merge: a branch is hooked, replaced, or without running statistics")
        conv: Any = self.dense.conv
        folds = [fold(*branch) for branch in branches]
        geometry = (conv.in_channels, conv.out_channels, 3, conv.stride, conv.padding, conv.dilation, conv.groups)
        merged = nn.Conv2d(*geometry, device="meta")
        weight, bias = (torch.stack(terms).sum(0) for terms in zip(*folds, strict=True))
        merged.weight = nn.Parameter(torch.empty_like(conv.weight).copy_(weight), conv.weight.requires_grad)
        merged.bias = nn.Parameter(bias.to(conv.weight.dtype), conv.weight.requires_grad)
        del self.dense, self.point, self.identity
        self.merged = merged.train(self.training)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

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
