"""Fused PyTorch layers for steel-defect detectors."""

from steelblocks.backends import use_backend
from steelblocks.models import create_model, list_models
from steelblocks.nn.conv import ConvBnAct
from steelblocks.nn.deform_conv import DeformConv2d, accelerate
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.repconv import RepConv
from steelblocks.ops.deform_conv import deform_conv2d

__version__ = "0.1.0"
__all__ = [
    "DLKA",
    "ConvBnAct",
    "DeformConv2d",
    "RepConv",
    "accelerate",
    "create_model",
    "deform_conv2d",
    "list_models",
    "use_backend",
]
