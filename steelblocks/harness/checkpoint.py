"""Checkpoints: one safetensors file that holds a model's tensors, and JSON that says how to rebuild and feed it."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from steelblocks.harness.files import write_atomically
from steelblocks.harness.recipe import NMS_IOU
from steelblocks.models import Detector, create_model
from steelblocks.weights import locate

FORMAT_VERSION = 1
_KEY = "steelblocks"
_TRAINING = "training/"


@dataclass
class Checkpoint:
    """A detector and what is needed to feed it.

    Attributes:
        image_size: The side of the square that images are fitted into.
        pixel_max: The 16-bit value that the model sees as 1; 255 after training on 8-bit images. Black is 0.
        nms_iou: The overlap at which a box suppresses a weaker one of its class.
        training: What `train` keeps about its run, as JSON.
        training_tensors: What `train` needs to resume.
        trained_on: The digests of the images that it has learnt from, in any run.
    """

    model: Detector
    classes: list[str]
    image_size: int
    pixel_max: int = 255
    training: dict[str, Any] = field(default_factory=dict)
    training_tensors: dict[str, Tensor] = field(default_factory=dict)
    nms_iou: float = NMS_IOU
    trained_on: frozenset[str] = frozenset()


def write_checkpoint(path: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    description = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.model.config,
        "classes": checkpoint.classes,
        "image_size": checkpoint.image_size,
        "pixel_range": [0, checkpoint.pixel_max],
        "nms_iou": checkpoint.nms_iou,
        "training": checkpoint.training,
        "trained_on": sorted(checkpoint.trained_on),
    }
    tensors = checkpoint.model.state_dict() | {_TRAINING + k: v for k, v in checkpoint.training_tensors.items()}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(Path(path), safetensors.torch.save(tensors, {_KEY: json.dumps(description)}))


def read_checkpoint(path: str | os.PathLike[str], training_tensors: bool = False) -> Checkpoint:
    """Gives the model in fp32, on the CPU and in evaluation mode. Runs no code from the file.

    Args:
        path: A file, or "neu-det" for the checkpoint that comes with the package.
    """
    path = locate(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such checkpoint file")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names if not name.startswith(_TRAINING)}
            wanted = [name for name in names if name not in weights] if training_tensors else []
            extras = {name.removeprefix(_TRAINING): file.get_tensor(name).clone() for name in wanted}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from error
    if _KEY not in metadata:
        raise ValueError(f"{path} is not a steelblocks checkpoint: it does not describe its model")
    try:
        description = json.loads(metadata[_KEY])
        if (version := description["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version}, and this steelblocks reads version {FORMAT_VERSION}")
        classes = description["classes"]
        if len(classes) != description["model"]["num_classes"]:
            raise ValueError("its class names do not fit its model")
        model = create_model(**description["model"])
        model.load_state_dict(weights)
        size, pixel_max = description["image_size"], description["pixel_range"][1]
        nms_iou = float(description.get("nms_iou", NMS_IOU))
        trained_on = frozenset(description.get("trained_on", ()))
        return Checkpoint(model.eval(), classes, size, pixel_max, description["training"], extras, nms_iou, trained_on)
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {type(error).__name__}: {error!s:.300}") from error
