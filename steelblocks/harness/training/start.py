"""What a run starts from: fresh weights, another checkpoint's, or its own last ones; and the settings that follow."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint
from steelblocks.harness.data import Dataset
from steelblocks.harness.data.images import to_input
from steelblocks.harness.report import console
from steelblocks.harness.training.batches import TrainingBatches
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.harness.training.recipe import Recipe
from steelblocks.harness.training.run_folder import INPUTS, RunFolder
from steelblocks.harness.training.transfer import transfer
from steelblocks.models import create_model

RECIPE_KEYS = [setting.name for setting in fields(Recipe)]


def recorded_settings(record: dict[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    settings = record["model"] | record["recipe"] | {key: record.get(key, default) for key, default in INPUTS.items()}
    for key, value in chosen.items():
        if settings[key] != (sorted(value) if key == "lwga_layers" else value):
            name = "model" if key == "name" else key
            raise ValueError(f"the run was started with {name} {settings[key]}, so it cannot resume with {value}")
    return settings


def inherited_settings(source: Checkpoint, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Fine-tuning keeps the image size, the suppression, and the architecture unless another model is named."""
    config = source.model.config
    architecture = config if chosen.get("name", config["name"]) == config["name"] else {}
    # The options of a switch that is turned off go with it.
    architecture = {key: value for key, value in architecture.items() if chosen.get(key.partition("_")[0]) is not False}
    return {"image_size": source.image_size, "nms_iou": source.nms_iou, **architecture, **chosen}


def first_checkpoint(
    dataset: Dataset, settings: Mapping[str, Any], recipe: Recipe, source: Checkpoint | None
) -> Checkpoint:
    arguments = {key: value for key, value in settings.items() if key not in (*RECIPE_KEYS, *INPUTS)}
    torch.manual_seed(recipe.seed)
    model = create_model(**{"name": "yolo11n", **arguments, "num_classes": len(dataset.classes)})
    pixel_max = settings.get("white_level") or dataset.white_level(source.pixel_max if source else 255)

    def some_images() -> Tensor:
        samples, count = dataset.splits["train"], max(8, images_for_statistics(recipe))
        spread = [samples[index * len(samples) // count] for index in range(count)]
        images = FittedImages(spread, recipe.image_size, model.in_channels, pixel_max)
        pixels = TrainingBatches(images, replace(recipe, batch_size=count))[0].pixels
        return to_input(pixels, model.in_channels, torch.device("cpu"))

    if source:
        share = transfer(source, model, dataset.classes, some_images)
        console.say(f"{share:.1%} of the weights come from {settings['weights']}")
    return Checkpoint(model, dataset.classes, recipe.image_size, pixel_max, nms_iou=recipe.nms_iou)


def images_for_statistics(recipe: Recipe) -> int:
    """Enough for 128 values on the coarsest map."""
    return math.ceil(128 / (recipe.image_size // 32) ** 2)


def last_checkpoint(folder: RunFolder, record: dict[str, Any]) -> Checkpoint:
    last = read_checkpoint(folder.last, training_tensors=True)
    held = {**last.model.config, "classes": last.classes, "image_size": last.image_size, "nms_iou": last.nms_iou}
    if record.get("white_level"):
        held["white_level"] = last.pixel_max
    recorded = record | record["model"] | record["recipe"]
    for key, value in held.items():
        if recorded[key] != value:
            raise ValueError(f"{folder.record} has {key} {recorded[key]}, but {folder.last} has {value}")
    return last
