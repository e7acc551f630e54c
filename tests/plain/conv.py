"""ConvBnAct in eager PyTorch."""

import copy

from torch import nn


def from_block(block):
    """For a block with the default activation."""
    return nn.Sequential(copy.deepcopy(block.conv), copy.deepcopy(block.bn), nn.SiLU()).train(block.training)
