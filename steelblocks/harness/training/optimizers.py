"""The optimisers that a recipe can name."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.harness.training.recipe import Recipe

MOMENTUM = 0.937
_MOMENTS = {"step", "exp_avg", "exp_avg_sq"}
STATE_KEYS = {"adamw": _MOMENTS, "sgd": {"momentum_buffer"}, "muon": {"momentum_buffer", *_MOMENTS}}
_QUINTIC = 3.4445, -4.775, 2.0315  # Jordan et al.'s odd polynomial, which drives singular values to about 1


def _adamw(groups: list[dict[str, Any]]) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, betas=(MOMENTUM, 0.999), fused=True)


def _orthogonalise(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _mixes_channels(parameter: Tensor) -> bool:
    """False for vectors, depthwise filters and those that read the image."""
    return parameter.dim() == 4 and parameter.shape[1] > 3


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum for dense filters, at the size of AdamW's steps, and AdamW for the rest.

    torch's own Muon takes only matrices, one at a time, and in bf16, which is slow on most CPUs.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.rest = _adamw([g | {"params": [p for p in g["params"] if not _mixes_channels(p)]} for g in groups])
        self.rest.state = self.state

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, rest in zip(self.param_groups, self.rest.param_groups, strict=True):
            rate = rest["lr"] = group["lr"]
            by_shape = defaultdict(list)
            for parameter in filter(_mixes_channels, group["params"]):
                by_shape[parameter.shape].append(parameter)
            for alike in by_shape.values():
                updates = _orthogonalise(torch.stack([self._look_ahead(parameter).flatten(1) for parameter in alike]))
                size = 0.2 * max(updates.shape[1:]) ** 0.5
                for parameter, update in zip(alike, updates, strict=True):
                    parameter.mul_(1 - rate * group["weight_decay"])
                    parameter.sub_(update.reshape(parameter.shape), alpha=rate * size)
        self.rest.step()

    def _look_ahead(self, parameter: Any) -> Tensor:
        if not (state := self.state[parameter]):
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return parameter.grad.lerp(state["momentum_buffer"].lerp_(parameter.grad, 1 - MOMENTUM), MOMENTUM)


def make_optimizer(parameters: list[nn.Parameter], recipe: Recipe) -> torch.optim.Optimizer:
    images = recipe.batch_size * max(1, round(recipe.step_images / recipe.batch_size))
    groups: list[dict[str, Any]] = [
        {
            "params": [p for p in parameters if p.dim() > 1],
            "weight_decay": recipe.weight_decay * images / recipe.step_images,
        },
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if recipe.optimizer == "muon":
        return Muon(groups)
    if recipe.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True, fused=True)
        # Left to itself it never fills these if its first step overflows, as a first step in fp16 often does.
        optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in parameters})
        return optimizer
    return _adamw(groups)
