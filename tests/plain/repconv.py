"""RepConv in eager PyTorch."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn


def _conv_bn(unit):
    return nn.Sequential(OrderedDict(conv=copy.deepcopy(unit.conv), bn=copy.deepcopy(unit.bn)))


class PlainRepConv(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.dense = _conv_bn(block.dense)
        self.point = _conv_bn(block.point)
        self.identity = copy.deepcopy(block.identity)

    def forward(self, x):
        total = self.dense(x)
        for branch in (self.point, self.identity):
            if branch is not None:
                total = total + branch(x)
        return F.silu(total)

    @torch.no_grad()
    def merge(self):
        """Adds the other branches to the centre of the 3×3 kernel, once both convolutions have been folded."""
        weight, bias, norm = self.dense.conv.weight, self.dense.conv.bias, self.identity
        weight[:, :, 1:2, 1:2] += self.point.conv.weight
        bias += self.point.conv.bias
        if norm is not None:
            scale = norm.weight / (norm.running_var + norm.eps).sqrt()
            channel = torch.arange(len(weight), device=weight.device)
            weight[channel, channel % weight.shape[1], 1, 1] += scale
            bias += norm.bias - scale * norm.running_mean
        self.point = self.identity = None


def from_block(block):
    """A copy of an unmerged `block` with the same state dict."""
    return PlainRepConv(block).train(block.training)
