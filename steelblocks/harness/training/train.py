"""A training run, from a data set to checkpoints, scores and pictures."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from steelblocks import backends
from steelblocks.harness.calibrate import calibrated
from steelblocks.harness.checkpoint import OWN, Checkpoint, read_checkpoint, write_checkpoint
from steelblocks.harness.data import Dataset, read_dataset
from steelblocks.harness.data.seen import hold_out, keys_and_likenesses, trained_on
from steelblocks.harness.evaluate import detect_all
from steelblocks.harness.files import write_json
from steelblocks.harness.metrics import SCORES, confusion_matrix, measure
from steelblocks.harness.report import console
from steelblocks.harness.report.plots import plot_history, plot_scores
from steelblocks.harness.thresholds import choose_thresholds
from steelblocks.harness.training.batches import Batch, TrainingBatches
from steelblocks.harness.training.distill import Teachers
from steelblocks.harness.training.fitted import FittedImages
from steelblocks.harness.training.learner import Learner, schedule, start_statistics
from steelblocks.harness.training.loss import TERMS
from steelblocks.harness.training.own_model import check_model
from steelblocks.harness.training.processes import Processes, join_processes, set_for_training
from steelblocks.harness.training.recipe import Recipe, check_number
from steelblocks.harness.training.run_folder import INPUTS, RunFolder, describe_environment
from steelblocks.harness.training.sizing import TINY_BOX, count_tiny_boxes, suit_to
from steelblocks.harness.training.start import (
    RECIPE_KEYS,
    chosen_settings,
    first_checkpoint,
    images_for_statistics,
    inherited_settings,
    last_checkpoint,
    recorded_settings,
)
from steelblocks.harness.training.windows import picture_size

STATISTICS_IMAGES = 96
SCORE_NOISE = 0.4  # by which mAP50-95 on one box varies between epochs that are as good as each other


class _Running(NamedTuple):
    """What may differ from one start of a run to the next."""

    workers: int | None
    cuda_graphs: bool
    on_epoch: Callable[[dict[str, float]], object]


def train(
    model: str | nn.Module | None,
    data: Path,
    out: Path,
    *,
    resume: bool = False,
    device: str | torch.device | None = None,
    workers: int | None = None,
    cuda_graphs: bool = True,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
    **options: Any,
) -> dict[str, Any] | None:
    """What `steelblocks.train` and the command both call."""
    check_number("workers", workers or 0, int, 0, 256)
    if not (on_epoch is None or callable(on_epoch)):
        raise TypeError(f"on_epoch must be a function, got {on_epoch!r:.80}")
    chosen, running = chosen_settings(model, options), _Running(workers, cuda_graphs, on_epoch or (lambda row: None))
    folder = RunFolder(out, model if isinstance(model, nn.Module) else None)
    with set_for_training(None if device is None else str(device)) as place, join_processes(place) as processes:
        results = _train(data, folder, chosen, processes, resume, running)
    if folder.module is not None and results:
        folder.module.zero_grad()
        read_checkpoint(folder.best, model=folder.module)
    return results


def _train(
    data: Path, folder: RunFolder, chosen: Mapping[str, Any], processes: Processes, resume: bool, running: _Running
) -> dict[str, Any] | None:
    out, module, leading = folder.path, folder.module, processes.rank == 0
    record = processes.from_first(folder.read(folder.record) if resume and leading else None)
    if not record and leading:
        folder.refuse_if_used()
    if record and record["model"].get(OWN) and module is None:
        raise ValueError(
            f"{out} trains a {record['model']['name']} of your own; resume it from Python, with that module"
        )
    settings = recorded_settings(record, chosen) if record else chosen
    continuing = processes.from_first(resume and folder.last.exists())
    source = read_checkpoint(settings["weights"], model=module) if settings.get("weights") and not continuing else None
    settings = inherited_settings(source, settings) if source else settings
    recipe = Recipe(**{key: settings[key] for key in RECIPE_KEYS if key in settings})
    if recipe.batch_size < processes.count:
        raise ValueError(f"a batch of {recipe.batch_size} cannot be shared among {processes.count} processes")
    last = last_checkpoint(folder, record) if continuing else None

    dataset = read_dataset(data, settings.get("unlabelled"))
    dataset.refuse_output(out)
    # A run of release 0.1 goes on with the splits that its history was scored on.
    is_older = bool(record) and "unlabelled" not in record
    dataset = dataset.without_repeats() if is_older else dataset
    fingerprint, seen = dataset.fingerprint(), frozenset[str]()
    if record and record["split"] != fingerprint:
        raise ValueError(f"the images, labels or split of {data} are not those that {out} was started on")
    if earlier := last or source:
        seen = trained_on(earlier.trained_on, folder.last if last else settings["weights"], dataset)
    teachers = {file: read_checkpoint(file) for file in settings.get("teachers") or ()}
    seen = seen.union(*(trained_on(teacher.trained_on, file, dataset) for file, teacher in teachers.items()))
    dataset = dataset if is_older else hold_out(dataset, seen)
    if leading:
        console.warn_of(dataset.problems)
    for split in ("train", "val"):
        if not any(len(sample.labels) for sample in dataset.split(split)):
            raise ValueError(f"the {split} split has no boxes")

    if not record:
        known_scale = source.scale if source and {*source.classes} & {*dataset.classes} else None
        recipe = suit_to(dataset.splits["train"], recipe, chosen, processes.count, known_scale or 0)
    if module is not None:
        check_model(module, dataset.classes, picture_size(dataset.splits["train"], recipe), processes.device)
    start = last or first_checkpoint(dataset, settings, recipe, source, module)
    teaching = Teachers(teachers, start, recipe, processes.device) if teachers else None
    start.trained_on = seen | keys_and_likenesses(dataset)
    record = record or {
        "data": os.path.abspath(data),
        "split": fingerprint,
        "classes": dataset.classes,
        "model": start.config,
        **{key: settings.get(key, default) for key, default in INPUTS.items()},
        "recipe": asdict(recipe),
        "environments": [],
    }
    with folder.locked() if leading else contextlib.nullcontext(), backends.recording() as served:
        if leading and not resume:
            folder.refuse_if_used()
        run = _Run(folder, dataset, start, recipe, processes, lambda: folder.write_record(record, served))
        if leading:
            record["environments"].append({"first_epoch": len(run.history) + 1, **describe_environment(processes)})
            run.write_record()
            folder.write_split(dataset)
        if not run.is_over():
            run.train(not (continuing or source), running, teaching)
        if not leading:
            return None
        results = run.report()
        run.add_ranges()  # after the last record, whose back ends are the run's own
        return results


class _Run:
    def __init__(
        self,
        folder: RunFolder,
        dataset: Dataset,
        start: Checkpoint,
        recipe: Recipe,
        processes: Processes,
        write_record: Callable[[], None],
    ) -> None:
        self.write_record = write_record
        self.folder, self.dataset, self.start, self.recipe, self.processes = folder, dataset, start, recipe, processes
        self.history = processes.from_first(folder.read_history(folder.last, start) if processes.rank == 0 else None)
        # The row of the epoch that best.safetensors holds. That file may be ahead of the last one, or gone.
        self.best = (folder.read_history(folder.best) or [{}])[-1] if processes.rank == 0 else {}
        if not self.history and self.best.get("epoch", 0) > recipe.validate_every:
            raise FileNotFoundError(
                f"{folder.path} has no {folder.last.name} to resume from; {self.way_on(folder.best)}"
            )
        if self.history and not self.is_over() and "learner" not in start.training:
            ended = f"the run ended at epoch {len(self.history)}, and kept no optimiser state"
            raise ValueError(f"{ended}; {self.way_on(folder.last)}")

    @staticmethod
    def way_on(file: Path) -> str:
        return f"to train further, pass --weights {file} and another --out"

    def best_epoch(self) -> int:
        """The last of equals, so that a run which has yet to score is not stopped or held at its first epoch."""
        return int(max(reversed(self.history), key=lambda row: row.get("map50_95", -1))["epoch"])

    def is_over(self) -> bool:
        done = len(self.history)
        return done > 0 and (done >= self.recipe.epochs or 0 < self.recipe.patience <= done - self.best_epoch())

    def train(self, from_scratch: bool, running: _Running, teachers: Teachers | None) -> None:
        recipe, processes, on_gpu = self.recipe, self.processes, self.processes.device.type == "cuda"
        fitting = recipe.image_size, self.start.in_channels, self.start.pixel_max, recipe.image_scale
        images = FittedImages(self.dataset.splits["train"], *fitting)
        batches = TrainingBatches(images, recipe, processes.rank, processes.count)
        if from_scratch:
            sample = replace(recipe, batch_size=max(recipe.batch_size, images_for_statistics(recipe) * processes.count))
            first = TrainingBatches(images, sample, processes.rank, processes.count)[0]
            start_statistics(self.start.model, first, processes.device)
        learner = Learner(
            self.start.model, recipe, batches.per_epoch, processes, running.cuda_graphs, batches.size, teachers
        )
        if self.history:
            try:
                learner.restore(self.start.training["learner"], self.start.training_tensors)
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                raise ValueError(
                    f"cannot resume from {self.folder.last}: {type(error).__name__}: {error!s:.300}"
                ) from error
            self.start.training_tensors.clear()
        if (workers := running.workers) is None:
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = min(12, cores - 1) if on_gpu and cores else torch.get_num_threads() // 4
        if processes.rank == 0:
            self._announce(batches)
        with contextlib.closing(batches.stream(len(self.history), workers, on_gpu)) as stream:
            while not self.is_over():
                rows, end = [], min(len(self.history) + recipe.validate_every, recipe.epochs)
                for epoch in range(len(self.history), end):
                    began = time.perf_counter()
                    losses = self._train_epoch(epoch, learner, batches, stream)
                    scores = self._validate(learner, batches) if epoch + 1 == end and processes.rank == 0 else {}
                    rate = schedule(recipe, (epoch + 1) * batches.per_epoch - 1, batches.per_epoch)[0]
                    seconds = time.perf_counter() - began
                    rows.append({"epoch": epoch + 1, **losses, **scores, "learning_rate": rate, "seconds": seconds})
                self.history = processes.from_first(self.history + rows)
                if processes.rank == 0:
                    self._save(learner)
                    for row in rows:
                        running.on_epoch(dict(row))

    def _announce(self, batches: TrainingBatches) -> None:
        recipe, samples, (width, height) = self.recipe, self.dataset.splits["train"], batches.size
        counts = f"{len(samples)} images, validating on {len(self.dataset.splits['val'])}"
        console.say(f"training {self.start.config['name']} on {self.processes.device}: {counts}")
        shown = f"windows at the scale {recipe.image_scale:g}," if recipe.image_scale else "images fitted into"
        pace = f"{recipe.batch_size} to a batch and about {max(recipe.batch_size, recipe.step_images)} to a step"
        console.say(f"an epoch has {len(batches.slots)} {shown} {width}×{height} pixels, {pace}")
        if tiny := count_tiny_boxes(samples, recipe):
            console.say(f"warning: {tiny} of the boxes shrink to under {TINY_BOX} pixels; set a larger --image-scale")

    def _train_epoch(
        self, epoch: int, learner: Learner, batches: TrainingBatches, stream: Iterator[Batch]
    ) -> dict[str, float]:
        """Gives the mean losses. A GPU's are looked at only here, at the end, so that no step waits for one."""
        first, alone_on_cpu = epoch * batches.per_epoch, self.processes == Processes(torch.device("cpu"))
        self.processes.seed(self.recipe.seed, epoch)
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

    def _validate(self, learner: Learner, batches: TrainingBatches) -> dict[str, float]:
        """Gives the scores, and leaves in `start` the thresholds that suit the learner's average."""
        if self.recipe.averaging:
            learner.settle_average(batches.some(STATISTICS_IMAGES))
        samples, classes, self.start.thresholds = self.dataset.splits["val"], self.dataset.classes, None
        try:
            found = detect_all(replace(self.start, model=learner.average), samples, self.processes.device)
        except FloatingPointError:  # early in a run, BatchNorm's running statistics lag behind the weights
            console.say("warning: the model's output overflows in validation, so this epoch scores 0")
            return dict.fromkeys(SCORES, 0.0)
        self.start.thresholds = choose_thresholds(samples, found, len(classes))
        summary = measure(samples, found, classes).summary
        return {key: summary[key] for key in SCORES}

    def _keep_if_best(self, checkpoint: Checkpoint) -> None:
        """Frames hold few defects, and an early epoch's lucky score on those must not outlast a model that is done."""
        row, boxes = self.history[-1], sum(len(sample.labels) for sample in self.dataset.splits["val"])
        to_beat = self.best.get("map50_95", -1)
        if self.best and self.recipe.image_scale:
            to_beat = max(to_beat, self.history[self.best_epoch() - 1]["map50_95"]) - SCORE_NOISE / math.sqrt(boxes)
        if row["map50_95"] >= to_beat:
            write_checkpoint(
                self.folder.best, replace(checkpoint, training={"history": self.history}, training_tensors={})
            )
            self.best = row

    def _save(self, learner: Learner) -> None:
        """The best first: a kill between the two repeats the epoch, and loses nothing."""
        row = self.history[-1]
        checkpoint = replace(self.start, model=learner.average, training={"history": self.history}, training_tensors={})
        self._keep_if_best(checkpoint)
        if not self.is_over():
            checkpoint.training["learner"], checkpoint.training_tensors = learner.state()
        write_checkpoint(self.folder.last, checkpoint)
        self.folder.write_history(self.history)
        self.write_record()
        losses = "  ".join(f"{term} {row[f'{term}_loss']:.3f}" for term in TERMS)
        scores = f"mAP50 {row['map50']:.3f}  mAP50-95 {row['map50_95']:.3f}"
        console.say(f"epoch {row['epoch']}/{self.recipe.epochs}  {losses}  {scores}  {row['seconds']:.1f} s")

    def add_ranges(self) -> None:
        """Once, for the weights that the run ends with. One that is killed before this gets them when it is resumed."""
        latest = None
        for file in (self.folder.last, self.folder.best):
            checkpoint = self.folder.read_checkpoint(file, training_tensors=True)
            if not checkpoint.has_ranges():
                checkpoint.ranges = latest  # which fit if the best epoch is the last
                try:
                    checkpoint = checkpoint if checkpoint.has_ranges() else calibrated(checkpoint, self.dataset)
                except ValueError as error:
                    console.say(f"warning: {file} gets no INT8 ranges: {error}")
                    continue
                write_checkpoint(file, checkpoint)
            latest = checkpoint.ranges

    def report(self) -> dict[str, Any]:
        """Scores both checkpoints as `eval` would, and draws the best one's pictures."""
        folder, samples, classes, results = self.folder, self.dataset.splits["val"], self.dataset.classes, {}
        if not self.best:
            self._keep_if_best(self.start)
        for name, row, file in (("last", self.history[-1], folder.last), ("best", self.best, folder.best)):
            if name == "last" or row != self.history[-1]:
                checkpoint = folder.read_checkpoint(file)
                found = detect_all(checkpoint, samples, self.processes.device)
                metrics = measure(samples, found, classes, checkpoint.thresholds_or())
            results[name] = {"epoch": row["epoch"], **metrics.summary}
        write_json(folder.metrics, results)
        self.write_record()
        folder.write_history(self.history)
        plot_history(folder.path, self.history)
        plot_scores(folder.path, metrics, confusion_matrix(samples, found, len(classes)))
        return results
