"""Fused PyTorch layers for steel-defect detectors."""

from steelblocks import _startup  # noqa: F401  (before torch, whose import is slow)
from steelblocks.backends import use_backend
from steelblocks.inference.deploy import calibrate, deploy, explain
from steelblocks.loading import load
from steelblocks.models import create_model, list_models
from steelblocks.nn.conv import ConvBnAct
from steelblocks.nn.deform_conv import DeformConv2d, accelerate
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.eca import ECA
from steelblocks.nn.lwga import LWGA
from steelblocks.nn.repconv import RepConv
from steelblocks.nn.sdep import SDEP
from steelblocks.nn.stem import SobelStem
from steelblocks.ops.deform_conv import deform_conv2d
from steelblocks.ops.deform_conv_onnx import portable_onnx

__version__ = "0.1.0"
__all__ = [
    "DLKA",
    "ECA",
    "LWGA",
    "SDEP",
    "ConvBnAct",
    "DeformConv2d",
    "RepConv",
    "SobelStem",
    "accelerate",
    "calibrate",
    "create_model",
    "deform_conv2d",
    "deploy",
    "explain",
    "list_models",
    "load",
    "portable_onnx",
    "use_backend",
]
