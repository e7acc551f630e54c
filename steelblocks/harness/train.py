"""A training run, from a data set to checkpoints, scores and pictures."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch

from steelblocks.harness import console
from steelblocks.harness.batches import Batch, TrainingBatches
from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.data import Dataset, read_dataset
from steelblocks.harness.detect import Finder
from steelblocks.harness.evaluate import detect_all
from steelblocks.harness.files import write_json
from steelblocks.harness.fitted import FittedImages
from steelblocks.harness.learner import Learner, schedule, start_statistics
from steelblocks.harness.loss import TERMS
from steelblocks.harness.metrics import SCORES, confusion_matrix, measure
from steelblocks.harness.plots import plot_history, plot_scores
from steelblocks.harness.processes import Processes
from steelblocks.harness.recipe import Recipe
from steelblocks.harness.run_folder import RunFolder, describe_environment
from steelblocks.harness.transfer import transfer
from steelblocks.models import Detector, create_model

_RECIPE_KEYS = [setting.name for setting in fields(Recipe)]


def train(
    data: Path,
    out: Path,
    settings: Mapping[str, Any],
    processes: Processes,
    resume: bool = False,
    workers: int | None = None,
    cuda_graphs: bool = True,
) -> dict[str, Any] | None:
    """Gives what it wrote to metrics.json, on rank 0.

    Args:
        settings: Those that the user chose, of: `Recipe`'s fields, `create_model`'s arguments, and "weights".
    """
    folder, leading = RunFolder(out), processes.rank == 0
    record = processes.from_first(folder.read(folder.record) if resume and leading else None)
    if record:
        settings = _recorded_settings(record, settings)
    elif leading:
        folder.refuse_if_used()
    continuing = processes.from_first(resume and folder.last.exists())
    source = read_checkpoint(settings["weights"]) if settings.get("weights") and not continuing else None
    settings = _inherited_settings(source, settings) if source else settings
    recipe = Recipe(**{key: settings[key] for key in _RECIPE_KEYS if key in settings})
    if recipe.batch_size < processes.count:
        raise ValueError(f"a batch of {recipe.batch_size} cannot be shared among {processes.count} processes")

    dataset = read_dataset(data)
    dataset.refuse_output(out)
    if leading:
        console.warn_of(dataset.problems)
    for split in ("train", "val"):
        if not any(len(sample.labels) for sample in dataset.split(split)):
            raise ValueError(f"the {split} split has no boxes")
    if record and record["split"] != dataset.fingerprint():
        raise ValueError(f"the images, labels or split of {data} are not those that {out} was started on")

    start = read_checkpoint(folder.last, True) if continuing else _first_checkpoint(dataset, settings, recipe, source)
    record = record or {
        "data": os.path.abspath(data),
        "split": dataset.fingerprint(),
        "classes": dataset.classes,
        "model": start.model.config,
        "weights": settings.get("weights"),
        "recipe": asdict(recipe),
        "environments": [],
    }
    with folder.locked() if leading else contextlib.nullcontext():
        run = _Run(folder, dataset, start, recipe, processes)
        if leading:
            if not resume:
                folder.refuse_if_used()
            record["environments"].append({"first_epoch": len(run.history) + 1, **describe_environment(processes)})
            write_json(folder.record, record)
            folder.write_split(dataset)
        if not run.is_over():
            run.train(not (continuing or source), workers, cuda_graphs)
        return run.report() if leading else None


def _recorded_settings(record: dict[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    settings = record["model"] | record["recipe"] | {"weights": record["weights"]}
    for key, value in chosen.items():
        if settings[key] != (sorted(value) if key == "lwga_layers" else value):
            name = "model" if key == "name" else key
            raise ValueError(f"the run was started with {name} {settings[key]}, so it cannot resume with {value}")
    return settings


def _inherited_settings(source: Checkpoint, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Fine-tuning keeps the image size, the suppression, and the architecture unless another model is named."""
    config = source.model.config
    architecture = config if chosen.get("name", config["name"]) == config["name"] else {}
    return {"image_size": source.image_size, "nms_iou": source.nms_iou, **architecture, **chosen}


def _first_checkpoint(
    dataset: Dataset, settings: Mapping[str, Any], recipe: Recipe, source: Checkpoint | None
) -> Checkpoint:
    arguments = {key: value for key, value in settings.items() if key not in (*_RECIPE_KEYS, "weights")}
    torch.manual_seed(recipe.seed)
    model = create_model(**{"name": "yolo11n", **arguments, "num_classes": len(dataset.classes)})
    if source:
        console.say(f"{transfer(source, model, dataset.classes):.1%} of the weights come from {settings['weights']}")
    pixel_max = max(sample.white_level for sample in dataset.samples)
    return Checkpoint(model, dataset.classes, recipe.image_size, pixel_max, nms_iou=recipe.nms_iou)


class _Run:
    def __init__(
        self, folder: RunFolder, dataset: Dataset, start: Checkpoint, recipe: Recipe, processes: Processes
    ) -> None:
        self.folder, self.dataset, self.start, self.recipe, self.processes = folder, dataset, start, recipe, processes
        self.history: list[dict[str, float]] = start.training.get("history", [])
        self.fitting = (recipe.image_size, start.model.in_channels, start.pixel_max)
        self.validation = FittedImages(dataset.splits["val"] if processes.rank == 0 else [], *self.fitting)

    def best_epoch(self) -> int:
        """The last of equals, so that a run which has yet to score is not stopped or held at its first epoch."""
        return int(max(reversed(self.history), key=lambda row: row.get("map50_95", -1))["epoch"])

    def is_over(self) -> bool:
        done = len(self.history)
        return done > 0 and (done == self.recipe.epochs or 0 < self.recipe.patience <= done - self.best_epoch())

    def train(self, from_scratch: bool, workers: int | None, cuda_graphs: bool) -> None:
        recipe, processes, on_gpu = self.recipe, self.processes, self.processes.device.type == "cuda"
        images = FittedImages(self.dataset.splits["train"], *self.fitting)
        batches = TrainingBatches(images, recipe, processes.rank, processes.count)
        torch.backends.cudnn.benchmark = True
        if from_scratch:
            enough = math.ceil(128 / (recipe.image_size // 32) ** 2)  # images for 128 values on the coarsest map
            sample = replace(recipe, batch_size=max(recipe.batch_size, enough * processes.count))
            first = TrainingBatches(images, sample, processes.rank, processes.count)[0]
            start_statistics(self.start.model, first, processes.device)
        learner = Learner(self.start.model, recipe, batches.per_epoch, processes, cuda_graphs)
        if self.history:
            learner.restore(self.start.training["learner"], self.start.training_tensors)
            self.start.training_tensors.clear()
        if workers is None:
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = min(12, cores - 1) if on_gpu and cores else torch.get_num_threads() // 4
        if processes.rank == 0:
            counts = f"{len(images)} images, validating on {len(self.validation)}"
            console.say(f"training {self.start.model.config['name']} on {processes.device}: {counts}")
        stream = batches.stream(len(self.history), workers, on_gpu)
        while not self.is_over():
            rows, end = [], min(len(self.history) + recipe.validate_every, recipe.epochs)
            for epoch in range(len(self.history), end):
                began = time.perf_counter()
                losses = self._train_epoch(epoch, learner, batches, stream)
                scores = self._validate(learner.average) if epoch + 1 == end and processes.rank == 0 else {}
                rate = schedule(recipe, (epoch + 1) * batches.per_epoch - 1, batches.per_epoch)[0]
                seconds = time.perf_counter() - began
                rows.append({"epoch": epoch + 1, **losses, **scores, "learning_rate": rate, "seconds": seconds})
            self.history = processes.from_first(self.history + rows)
            if processes.rank == 0:
                self._save(learner)

    def _train_epoch(
        self, epoch: int, learner: Learner, batches: TrainingBatches, stream: Iterator[Batch]
    ) -> dict[str, float]:
        """Gives the mean losses. A GPU's are looked at only here, at the end, so that no step waits for one."""
        first, alone_on_cpu = epoch * batches.per_epoch, self.processes == Processes(torch.device("cpu"))
        steps = []
        with console.progress_bar(self.processes.rank == 0) as bar:
            numbers = range(first, first + batches.per_epoch)
            for number in bar.track(numbers, description=f"epoch {epoch + 1}/{self.recipe.epochs}"):
                steps.append(learner.learn(number, next(stream)))
                if alone_on_cpu and not steps[-1].isfinite().all():
                    break
        losses = self.processes.add_up(torch.stack(steps)).cpu()
        kept = f"{self.folder.last} still holds epoch {len(self.history)}" if self.history else "nothing was saved"
        advice = f"a lower --learning-rate may help; {kept}"
        for position, terms in enumerate(losses.tolist()):
            if bad := [f"{term} loss is {x}" for term, x in zip(TERMS, terms, strict=True) if not math.isfinite(x)]:
                cause = "the weights have diverged" if first + position else "the first weights give it"
                raise FloatingPointError(f"epoch {epoch + 1}, batch {position + 1}: the {bad[0]}, as {cause}; {advice}")
        if not learner.is_finite():
            raise FloatingPointError(f"epoch {epoch + 1}: the weights or statistics are no longer finite; {advice}")
        return {f"{term}_loss": mean for term, mean in zip(TERMS, losses.mean(0).tolist(), strict=True)}

    def _validate(self, model: Detector) -> dict[str, float]:
        try:
            found = detect_all(Finder(replace(self.start, model=model), self.processes.device), self.validation)
        except FloatingPointError:  # early in a run, BatchNorm's running statistics lag behind the weights
            console.say("warning: the model's output overflows in validation, so this epoch scores 0")
            return dict.fromkeys(SCORES, 0.0)
        summary = measure(self.validation.samples, found, self.dataset.classes).summary
        return {key: summary[key] for key in SCORES}

    def _save(self, learner: Learner) -> None:
        """The best first: a kill between the two repeats the epoch, and loses nothing."""
        row = self.history[-1]
        checkpoint = replace(self.start, model=learner.average, training={"history": self.history}, training_tensors={})
        if self.best_epoch() == len(self.history):
            write_checkpoint(self.folder.best, checkpoint)
        if not self.is_over():
            checkpoint.training["learner"], checkpoint.training_tensors = learner.state()
        write_checkpoint(self.folder.last, checkpoint)
        self.folder.write_history(self.history)
        losses = "  ".join(f"{term} {row[f'{term}_loss']:.3f}" for term in TERMS)
        scores = f"mAP50 {row['map50']:.3f}  mAP50-95 {row['map50_95']:.3f}"
        console.say(f"epoch {row['epoch']}/{self.recipe.epochs}  {losses}  {scores}  {row['seconds']:.1f} s")

    def report(self) -> dict[str, Any]:
        """Scores both checkpoints as `eval` would, and draws the best one's pictures."""
        folder, samples, classes, results = self.folder, self.validation.samples, self.dataset.classes, {}
        for name, epoch, file in (("last", len(self.history), folder.last), ("best", self.best_epoch(), folder.best)):
            if name == "last" or epoch != len(self.history):
                finder = Finder(read_checkpoint(file), self.processes.device)
                found = detect_all(finder, self.validation)
                metrics = measure(samples, found, classes)
            results[name] = {"epoch": epoch, **metrics.summary}
        write_json(folder.metrics, results)
        folder.write_history(self.history)
        plot_history(folder.path, self.history)
        plot_scores(folder.path, metrics, confusion_matrix(samples, found, len(classes)))
        return results
