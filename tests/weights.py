"""Weights under which a wrong formula shows: fresh ones have identity BatchNorms and zero offsets."""

import torch
from torch import nn


@torch.no_grad()
def as_if_trained(model, example):
    """Perturbs `model`, gives its BatchNorms statistics near those of `example`, and returns it in evaluation mode."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.weight.uniform_(0.3, 0.7)
        norm.bias.normal_(0, 0.2)
    for parameter in model.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.02)
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.momentum = 1.0
    model.train()(example)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
        norm.running_var.mul_(torch.empty_like(norm.running_var).uniform_(1, 1.5))
    return model.eval()
