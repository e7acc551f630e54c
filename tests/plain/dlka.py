"""DLKA in eager PyTorch, on torchvision's deformable convolution."""

import copy

import torch.nn.functional as F
from torch import nn

from tests.plain import deform_conv


class PlainStage(nn.Module):
    def __init__(self, stage):
        super().__init__()
        self.offset = copy.deepcopy(stage.offset)
        self.deform = deform_conv.from_block(stage.deform)

    def forward(self, x):
        return self.deform(x, self.offset(x))


class PlainDLKA(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.project_in = copy.deepcopy(block.project_in)
        self.near = PlainStage(block.near)
        self.far = PlainStage(block.far)
        self.mix = copy.deepcopy(block.mix)
        self.project_out = copy.deepcopy(block.project_out)

    def forward(self, x):
        features = F.gelu(self.project_in(x))
        context = self.far(self.near(features))
        if self.project_out is None:
            return x + context * self.mix(context).sigmoid()
        return x + self.project_out(features * self.mix(context))


def from_block(block):
    """A copy of `block` with the same state dict."""
    return PlainDLKA(block).train(block.training)
