"""A run's folder: its files, and the rules that keep one run from overwriting another."""

import copy
import csv
import io
import itertools
import json
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
import filelock
import numpy as np
import torch
from torch import nn

from steelblocks import __version__
from steelblocks.harness.checkpoint import OWN, Checkpoint, read_checkpoint
from steelblocks.harness.data import Dataset
from steelblocks.harness.files import write_atomically, write_json
from steelblocks.harness.training.loss import TERMS
from steelblocks.harness.training.processes import Processes
from steelblocks.harness.training.recipe import Recipe, check_number
from steelblocks.models.factory import model_config

LOCK_SECONDS = 8  # the workers of a run that was killed take a few seconds to notice, and hold its lock until then
# A record's other settings, and their defaults.
INPUTS = {"weights": None, "teachers": None, "unlabelled": "skip", "white_level": None}
_RECORD = {"split": str, "classes": list, "model": dict, "weights": str | None, "recipe": dict, "environments": list}
_SCORES = ("map50", "map50_95")
_METRICS = {"best": dict, "last": dict}


def _is_row(row: Any, epoch: int, last: bool) -> bool:
    """Of a history. Only an epoch that was validated has scores."""
    columns = {"epoch", *(f"{term}_loss" for term in TERMS), "learning_rate", "seconds"}
    if not isinstance(row, dict) or not row.keys() >= (columns | {*_SCORES} if last else columns):
        return False
    return row["epoch"] == epoch and all(type(value) in (int, float) for value in row.values())


def check_teachers(files: Any) -> None:
    if not isinstance(files, list) or not all(isinstance(file, str | os.PathLike) for file in files):
        raise ValueError(f"teachers must be a list of checkpoints' files, got {files!r:.80}")


class RunFolder:
    """`module` is the user's own, if the run trains one."""

    def __init__(self, path: Path, module: nn.Module | None = None) -> None:
        self.path, self.module = path, module
        self.record, self.metrics = path / "run.json", path / "metrics.json"
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"

    def refuse_if_used(self) -> None:
        if any(file.exists() for file in (self.metrics, self.best, self.last)):
            raise FileExistsError(f"{self.path} holds an earlier run; pass --resume to continue it, or another --out")
        if self.record.exists():
            self.read(self.record)  # one of ours, from a start that saved nothing, may be replaced

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=LOCK_SECONDS)
        except filelock.Timeout as error:
            raise OSError(f"another process is training in {self.path}") from error
        with lock:
            yield

    def read(self, file: Path) -> dict[str, Any]:
        if not file.is_file():
            state = "an unfinished run" if self.record.is_file() else "no run"
            raise FileNotFoundError(f"{self.path} holds {state}: it has no {file.name}")
        kinds: dict[str, Any] = _RECORD if file == self.record else _METRICS
        try:
            content = json.loads(file.read_bytes())
            if not isinstance(content, dict) or not kinds.keys() <= content.keys():
                raise ValueError("it was not written by `steelblocks train`")
            for key, kind in kinds.items():
                if not isinstance(content[key], kind):
                    raise ValueError(f"its {key} cannot be {content[key]!r}")
            if file == self.record:  # a setting that the run's release did not have was at its default
                content["recipe"], model = asdict(Recipe(**content["recipe"])), content["model"]
                content["model"] = model if model.get(OWN) and "name" in model else model_config(**model)
                if content.get("white_level") is not None:
                    check_number("white_level", content["white_level"], int, 256, 65535)
                check_teachers(content.get("teachers") or [])
                if len(content["classes"]) != content["model"].get("num_classes"):
                    raise ValueError("its class names do not fit its model")
            else:
                for checkpoint, score in itertools.product(kinds, _SCORES):
                    check_number(score, content[checkpoint].get(score), float, 0, 1)
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"cannot use {file}: {error!s:.300}") from error
        return content

    def read_checkpoint(self, file: Path, training_tensors: bool = False) -> Checkpoint:
        """With a model on the CPU, which is not the run's."""
        return read_checkpoint(
            file, training_tensors, None if self.module is None else copy.deepcopy(self.module).cpu()
        )

    def read_history(self, file: Path, checkpoint: Checkpoint | None = None) -> list[dict[str, float]]:
        """The epochs that led to one of the run's checkpoints; none if there is no such file."""
        if not file.exists():
            return []
        history = (checkpoint or self.read_checkpoint(file)).training.get("history")
        rows = history if isinstance(history, list) else []
        if not rows or not all(_is_row(row, epoch, epoch == len(rows)) for epoch, row in enumerate(rows, 1)):
            raise ValueError(f"{file} does not hold the history of a run")
        return rows

    def write_record(self, record: dict[str, Any], served: Mapping[str, set[str]]) -> None:
        """`served` has the back ends that have run each operation since the latest start."""
        record["environments"][-1]["backends"] = {name: ", ".join(sorted(served[name])) for name in sorted(served)}
        write_json(self.record, record)

    def write_split(self, dataset: Dataset) -> None:
        root = dataset.root
        splits = {name: [s.path.relative_to(root).as_posix() for s in found] for name, found in dataset.splits.items()}
        write_json(self.path / "split.json", {"root": str(root), **splits, "problems": [*map(str, dataset.problems)]})

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)
        write_atomically(self.path / "history.csv", text.getvalue().encode())


def describe_environment(processes: Processes) -> dict[str, Any]:
    import OpenImageIO  # not at the top, since it sets a variable in the environment

    device = processes.device
    versions = {"steelblocks": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {module.__name__: module.__version__ for module in (torch, np, cv2, OpenImageIO)},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "processes": processes.count,
        "threads": torch.get_num_threads(),
    }
