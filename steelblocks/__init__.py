"""Fused PyTorch layers for steel-defect detectors."""

from typing import TYPE_CHECKING, Any

from steelblocks import _startup  # noqa: F401  (before torch, whose import is slow)
from steelblocks.backends import use_backend
from steelblocks.inference.deploy import calibrate, deploy, explain
from steelblocks.loading import load, train
from steelblocks.models import create_model, list_models
from steelblocks.nn.accelerate import accelerate
from steelblocks.nn.conv import ConvBnAct
from steelblocks.nn.deform_conv import DeformConv2d
from steelblocks.nn.deform_conv_pack import DeformConv2dPack, ModulatedDeformConv2dPack
from steelblocks.nn.dlka import DLKA
from steelblocks.nn.eca import ECA
from steelblocks.nn.load_original import load_original
from steelblocks.nn.lwga import LWGA
from steelblocks.nn.repconv import RepConv
from steelblocks.nn.sdep import SDEP
from steelblocks.nn.stem import SobelStem
from steelblocks.ops.deform_conv import deform_conv2d
from steelblocks.ops.deform_conv_onnx import portable_onnx

if TYPE_CHECKING:
    from steelblocks.harness.predictor import Predictor as Predictor

__version__ = "0.1.0"
__all__ = [
    "DLKA",
    "ECA",
    "LWGA",
    "SDEP",
    "ConvBnAct",
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2dPack",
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
    "load_original",
    "portable_onnx",
    "train",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    """`Predictor` needs the harness and its dependencies, so it is imported at first use, and left out of `__all__`."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from steelblocks.harness.predictor import Predictor

    return Predictor
