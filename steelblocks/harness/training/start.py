"""What a run starts from: fresh weights, another checkpoint's, or its own last ones; and the settings that follow."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from steelblocks.harness.checkpoint import Checkpoint, channels_of, own_name, read_checkpoint
from steelblocks.harness.data import Dataset
from steelblocks.harness.data.images import to_input
from steelblocks.harness.report import console
from steelblocks.harness.scaling import describe_fitting
from steelblocks.harness.training.batches import TrainingBatches
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.harness.training.recipe import Recipe, check_number
from steelblocks.harness.training.run_folder import INPUTS, RunFolder, check_teachers
from steelblocks.harness.training.transfer import transfer
from steelblocks.models import Switches, create_model
from steelblocks.weights import locate

RECIPE_KEYS = [setting.name for setting in fields(Recipe)]


MODEL_KEYS = ["name", "in_channels", *(setting.name for setting in fields(Switches))]


def _lasting_name(checkpoint: str | os.PathLike[str]) -> str:
    """The same from any folder, and for a shipped one from any installation."""
    name = os.fspath(checkpoint)
    return os.path.abspath(name) if locate(name) == Path(name) else name


def chosen_settings(model: str | nn.Module | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, with the model's name, as a run's record holds them."""
    if unknown := options.keys() - {*RECIPE_KEYS, *INPUTS, *MODEL_KEYS[1:]}:
        raise TypeError(f"train has no option {min(unknown)!r}; `steelblocks train --help` lists them")
    chosen: dict[str, Any] = {k: list(x) if isinstance(x, tuple) else x for k, x in options.items() if x is not None}
    if not isinstance(model, nn.Module):
        chosen |= {} if model is None else {"name": model}
    elif switches := chosen.keys() & MODEL_KEYS:
        raise ValueError(f"{min(switches)} is an option of a model that is given by name, and not of a module")
    if "weights" in chosen:
        chosen["weights"] = _lasting_name(chosen["weights"])
    if "teachers" in chosen:
        check_teachers(chosen["teachers"])
        chosen["teachers"] = [_lasting_name(file) for file in chosen["teachers"]]
    check_number("white_level", chosen.get("white_level", 256), int, 256, 65535)
    if chosen.get("in_channels", 3) not in (1, 3):
        raise ValueError(f"in_channels must be 1 or 3, got {chosen['in_channels']!r:.80}")
    return chosen


def recorded_settings(record: dict[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    settings = record["model"] | record["recipe"] | {key: record.get(key, default) for key, default in INPUTS.items()}
    for key, value in chosen.items():
        if settings.get(key) != (sorted(value) if key == "lwga_layers" else value):
            name = "model" if key == "name" else key
            raise ValueError(f"the run was started with {name} {settings.get(key)}, so it cannot resume with {value}")
    return settings


def inherited_settings(source: Checkpoint, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Fine-tuning keeps the image size, the suppression, and the architecture unless another model is named."""
    config = source.config
    architecture = config if chosen.get("name", config["name"]) == config["name"] else {}
    # The options of a switch that is turned off go with it.
    architecture = {key: value for key, value in architecture.items() if chosen.get(key.partition("_")[0]) is not False}
    return {"image_size": source.image_size, "nms_iou": source.nms_iou, **architecture, **chosen}


def first_checkpoint(
    dataset: Dataset, settings: Mapping[str, Any], recipe: Recipe, source: Checkpoint | None, module: nn.Module | None
) -> Checkpoint:
    """With the user's `module`, which is `source`'s model if there are both, or else with a new model."""
    samples, arguments = dataset.splits["train"], {key: settings[key] for key in MODEL_KEYS if key in settings}
    torch.default_generator.manual_seed(recipe.seed)
    model: Any = module
    if module is None:
        model = create_model(**{"name": "yolo11n", **arguments, "num_classes": len(dataset.classes)})
    pixel_max = settings.get("white_level") or dataset.white_level(source.pixel_max if source else 255)

    def some_images() -> Tensor:
        count = max(8, images_for_statistics(recipe))
        spread = [samples[index * len(samples) // count] for index in range(count)]
        images = FittedImages(spread, recipe.image_size, channels_of(model), pixel_max, recipe.image_scale)
        pixels = TrainingBatches(images, replace(recipe, batch_size=count))[0].pixels
        return to_input(pixels, channels_of(model), torch.device("cpu"))

    if source and module is None:
        share = transfer(source, model, dataset.classes, some_images)
        console.say(f"{share:.1%} of the weights come from {settings['weights']}")
    elif source and source.classes != dataset.classes:
        raise ValueError(f"the weights are for the classes {source.classes!r:.200}, and a module's cannot be changed")
    start = Checkpoint(model, dataset.classes, recipe.image_size, pixel_max, nms_iou=recipe.nms_iou)
    start.module = None if module is None else own_name(module)
    fitting = describe_fitting([(sample.width, sample.height) for sample in samples], recipe.image_size)
    start.scale, start.fitted_sizes = (recipe.image_scale, ()) if recipe.image_scale else fitting
    return start


def images_for_statistics(recipe: Recipe) -> int:
    """Enough for 128 values on the coarsest map."""
    return math.ceil(128 / (recipe.image_size // 32) ** 2)


def last_checkpoint(folder: RunFolder, record: dict[str, Any]) -> Checkpoint:
    last = read_checkpoint(folder.last, True, folder.module)
    held = {**last.config, "classes": last.classes, "image_size": last.image_size, "nms_iou": last.nms_iou}
    held["image_scale"] = 0 if last.fitted_sizes else last.scale or 0
    if record.get("white_level"):
        held["white_level"] = last.pixel_max
    recorded = record | record["model"] | record["recipe"]
    for key, value in held.items():
        if recorded.get(key) != value:
            raise ValueError(f"{folder.record} has {key} {recorded.get(key)}, but {folder.last} has {value}")
    return last
