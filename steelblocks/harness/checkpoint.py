"""Checkpoints: one safetensors file that holds a model's tensors, and JSON that says how to rebuild and feed it."""

import contextlib
import copy
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from steelblocks.harness.files import write_atomically
from steelblocks.harness.ranges import StoredRanges
from steelblocks.harness.scaling import MAX_SCALE, MIN_SCALE, Size, choose_scale
from steelblocks.harness.training.recipe import NMS_IOU, check_image_size, check_number
from steelblocks.inference.deploy import Deployed
from steelblocks.models import Detector, create_model
from steelblocks.weights import locate

FORMAT_VERSION = 1
USUAL_THRESHOLD = 0.25
OWN = "own_module"  # a key of the description of a model that `create_model` cannot build
_KEY = "steelblocks"
_TRAINING = "training/"
# A layer's settings that evaluation does not read
_TRAINING_ONLY = ("training", "momentum", "track_running_stats", "reset_parameters")


def channels_of(model: nn.Module) -> int:
    return getattr(model, "in_channels", 3)


@dataclass
class Checkpoint:
    """A detector and what is needed to feed it.

    Attributes:
        image_size: The side of the square that images are fitted into.
        pixel_max: The 16-bit value that the model sees as 1; 255 after training on 8-bit images. Black is 0.
        nms_iou: The overlap at which a box suppresses a weaker one of its class.
        training: What `train` keeps about its run, as JSON.
        training_tensors: What `train` needs to resume.
        trained_on: The digests and likenesses of the images that it has learnt from, in any run.
        ranges: For INT8. They are neither used nor written once the model's weights have changed.
        scale: The model's pixels for each pixel of a training picture, if that is known.
        fitted_sizes: Of training pictures that were fitted into the square, as any that are like them will be.
        thresholds: The score that each class must pass.
        module: The name of the model's class, if it is a user's own. The file then loads only into such a module.
    """

    model: nn.Module
    classes: list[str]
    image_size: int
    pixel_max: int = 255
    training: dict[str, Any] = field(default_factory=dict)
    training_tensors: dict[str, Tensor] = field(default_factory=dict)
    nms_iou: float = NMS_IOU
    trained_on: frozenset[str] = frozenset()
    ranges: StoredRanges | None = None
    scale: float | None = None
    fitted_sizes: tuple[Size, ...] = ()
    thresholds: list[float] | None = None
    module: str | None = None

    @property
    def in_channels(self) -> int:
        return channels_of(self.model)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments of `create_model`; or the little that is known of a user's own module."""
        if self.module:
            return {"name": self.module, "num_classes": len(self.classes), "in_channels": self.in_channels, OWN: True}
        if not isinstance(self.model, Detector):
            raise TypeError(
                f"a checkpoint holds a detector as `create_model` gives it, not a {type(self.model).__name__}"
            )
        return self.model.config

    def scale_for(self, width: int, height: int) -> float | None:
        """The model's pixels for each of such a picture's, or None if it is to be fitted into the square."""
        return choose_scale((width, height), self.image_size, self.scale, self.fitted_sizes)

    def thresholds_or(self, conf: float | None = None) -> list[float]:
        """For each class: `conf`, or else its own, or else the usual one."""
        if conf is None and self.thresholds is not None:
            return self.thresholds
        return [USUAL_THRESHOLD if conf is None else conf] * len(self.classes)

    def has_ranges(self) -> bool:
        return self.ranges is not None and self.ranges.fit(self.model)

    def calibration(self) -> dict[str, Tensor]:
        """For `deploy(model, precision="int8", calibration=...)`. Raises ValueError if it has none for its weights."""
        if self.ranges is None or not self.has_ranges():
            way = "steelblocks export --weights FILE --calibrate DATA --out NEW.safetensors"
            raise ValueError(f"the checkpoint has no INT8 ranges for its weights; add them with: {way}")
        return self.ranges.tensors()


def _operating_settings(description: dict[str, Any]) -> dict[str, Any]:
    """`Checkpoint`'s scale, fitted sizes and thresholds, which a file need not have."""
    scale, sizes, thresholds = (description.get(key) for key in ("scale", "fitted_sizes", "thresholds"))
    if scale is not None:
        check_number("scale", scale, float, MIN_SCALE, MAX_SCALE)
    for size in sizes or ():
        if not isinstance(size, list) or len(size) != 2:
            raise ValueError(f"fitted_sizes must hold pairs of a width and a height, got {size!r}")
        for side in size:
            check_number("a side in fitted_sizes", side, int, 1, 2**31)
    if thresholds is not None and not (isinstance(thresholds, list) and len(thresholds) == len(description["classes"])):
        raise ValueError(f"thresholds must be a list with one for each class, got {thresholds!r}")
    for threshold in thresholds or ():
        check_number("a threshold", threshold, float, 0, 1)
    return {"scale": scale, "fitted_sizes": tuple(map(tuple, sizes or ())), "thresholds": thresholds}


def _filled(config: dict[str, Any], weights: dict[str, Tensor], model: nn.Module | None = None) -> nn.Module:
    """`model`, or else the one that `config` describes, with these weights. It is unchanged if they do not fit."""
    if model is None and config.get(OWN):
        way = "build that module in Python and pass it as `model`, as in steelblocks.load(path, model=module)"
        raise ValueError(f"it holds the weights of a {config['name']} of your own, and none of its code; {way}")
    for name, tensor in weights.items():
        if not (tensor.is_floating_point() or name.endswith("num_batches_tracked") or config.get(OWN)):
            raise ValueError(f"{name} holds {tensor.dtype}, not floating-point numbers")
    if model is None:
        with torch.random.fork_rng(devices=[]):
            model = create_model(**config)
    else:
        copy.deepcopy(model).load_state_dict(weights)  # a failure would leave it half loaded
    model.load_state_dict(weights)
    model.eval()
    return model


def _rebuild(text: str, tensors: dict[str, Tensor], model: nn.Module | None = None) -> Checkpoint:
    """From a file's contents. Raises ValueError with the cause if they are not a checkpoint's."""
    try:
        description = json.loads(text)
        if (version := description["format_version"]) != FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}, and this steelblocks reads version {FORMAT_VERSION}")
        classes, size, training = description["classes"], description["image_size"], description["training"]
        nms_iou, trained_on = description.get("nms_iou", NMS_IOU), description.get("trained_on", [])
        black, white = description["pixel_range"]
        check_image_size(size)
        check_number("nms_iou", nms_iou, float, 0, 1)
        check_number("the start of pixel_range", black, int, 0, 0)
        check_number("pixel_max, the end of pixel_range,", white, int, 1, 65535)
        for key, names in (("classes", classes), ("trained_on", trained_on)):
            if not (isinstance(names, list) and all(isinstance(n, str) for n in names) and len({*names}) == len(names)):
                raise ValueError(f"{key} must be a list of different strings, got {names!r}")
        if len(classes) != description["model"]["num_classes"]:
            raise ValueError("its class names do not fit its model")
        if not isinstance(training, dict):
            raise ValueError(f"training must be a mapping, got {training!r}")
        settings = _operating_settings(description)
        ranges = StoredRanges(**description["ranges"]) if "ranges" in description else None
        weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TRAINING)}
        extras = {
            name.removeprefix(_TRAINING): tensor.clone() for name, tensor in tensors.items() if name not in weights
        }
        is_given, model = model is not None, _filled(description["model"], weights, model)
        settings["module"] = own_name(model) if is_given else None
    except KeyError as error:
        raise ValueError(f"its description has no {error}") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(" ".join(str(error).split())[:300]) from error
    return Checkpoint(
        model, classes, size, white, training, extras, float(nms_iou), frozenset(trained_on), ranges, **settings
    )


def _refuse_edits(model: nn.Module, rebuilt: nn.Module) -> None:
    """A file holds the tensors alone, so any other change to what a layer computes would be lost."""
    layers, twins = dict(model.named_modules(remove_duplicate=False)), dict(rebuilt.named_modules())
    for name in twins | layers:
        layer, twin = layers.get(name), twins.get(name)
        kind: Any = nn.BatchNorm2d if type(layer) is nn.SyncBatchNorm else type(layer)
        kind = kind.__bases__[-1] if isinstance(layer, Deployed) else kind
        if layer is None or twin is None or kind.forward is not type(twin).forward or "forward" in vars(layer):
            raise ValueError(f"{name or 'the model'} has been added, removed or replaced")
        for key, value in vars(twin).items():
            if key[0] != "_" and key not in _TRAINING_ONLY and (found := getattr(layer, key, None)) != value:
                raise ValueError(f"{name}.{key} is {found!r}, and would load as {value!r}")


def own_name(model: nn.Module) -> str | None:
    """For `Checkpoint.module`: None if `create_model` builds the same, and else the name of the model's class."""
    if isinstance(model, Detector):
        with contextlib.suppress(ValueError, RuntimeError):
            _refuse_edits(model, _filled(model.config, model.state_dict()))
            return None
    return type(model).__name__


def write_checkpoint(path: str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Raises ValueError, and leaves any file as it is, unless `read_checkpoint` would give the same model back."""
    model = checkpoint.model
    description = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.config,
        "classes": checkpoint.classes,
        "image_size": checkpoint.image_size,
        "pixel_range": [0, checkpoint.pixel_max],
        "nms_iou": checkpoint.nms_iou,
        "scale": checkpoint.scale,
        "fitted_sizes": checkpoint.fitted_sizes,
        "thresholds": checkpoint.thresholds,
        "training": checkpoint.training,
        "trained_on": sorted(checkpoint.trained_on),
    }
    if checkpoint.ranges is not None and checkpoint.has_ranges():
        description["ranges"] = checkpoint.ranges._asdict()
    text, weights = json.dumps(description, separators=(",", ":")), model.state_dict()
    try:
        if checkpoint.module:
            _rebuild(text, weights, copy.deepcopy(model))
        else:
            _refuse_edits(model, _rebuild(text, weights).model)
    except ValueError as error:
        raise ValueError(f"{path} was not written, as it would not load as the same model: {error}") from error
    tensors = weights | {_TRAINING + name: tensor for name, tensor in checkpoint.training_tensors.items()}
    tensors = {
        name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
    }  # tied ones too
    write_atomically(Path(path), safetensors.torch.save(tensors, {_KEY: text}))


def read_checkpoint(
    path: str | os.PathLike[str], training_tensors: bool = False, model: nn.Module | None = None
) -> Checkpoint:
    """Gives the model in fp32, on the CPU and in evaluation mode. Runs no code from the file.

    Args:
        path: A file, or the name of a checkpoint that comes with the package, such as "neu-det".
        model: A module to load the weights into, where it is. A checkpoint of a user's own module needs one.
    """
    path = locate(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such checkpoint file")
    try:
        with path.open("rb") as opened, safetensors.safe_open(_utf8_name(path, opened.fileno()), "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if _KEY not in metadata:
                raise ValueError("it is not a steelblocks checkpoint, as it does not describe its model")
            wanted = [name for name in names if training_tensors or not name.startswith(_TRAINING)]
            return _rebuild(metadata[_KEY], {name: file.get_tensor(name) for name in wanted}, model)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error})") from error
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _utf8_name(path: Path, descriptor: int) -> str | Path:
    """safetensors takes no other, and a POSIX name may be any bytes."""
    return f"/dev/fd/{descriptor}" if os.name == "posix" else path
