"""The detectors: YOLO11, YOLOv11-LLR and EFAS-YOLO."""

from steelblocks.models.detector import Detector
from steelblocks.models.factory import create_model, list_models
from steelblocks.models.switches import Switches

__all__ = ["Detector", "Switches", "create_model", "list_models"]
