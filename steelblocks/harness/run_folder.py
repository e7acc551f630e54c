"""A run's folder: its files, and the rules that keep one run from overwriting another."""

import csv
import io
import json
import os
import platform
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import cv2
import filelock
import numpy as np
import torch

from steelblocks import __version__, backends
from steelblocks.harness.data import Dataset
from steelblocks.harness.files import write_atomically, write_json
from steelblocks.harness.processes import Processes
from steelblocks.harness.recipe import Recipe

LOCK_SECONDS = 8  # the workers of a run that was killed take a few seconds to notice, and hold its lock until then


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record, self.metrics = path / "run.json", path / "metrics.json"
        self.best, self.last = path / "best.safetensors", path / "last.safetensors"

    def refuse_if_used(self) -> None:
        if any(file.exists() for file in (self.metrics, self.best, self.last)):
            raise FileExistsError(f"{self.path} holds an earlier run; pass --resume to continue it, or another --out")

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
        try:
            content = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}") from error
        keys = {"split", "classes", "model", "weights", "recipe", "environments"} if file == self.record else {"last"}
        if not isinstance(content, dict) or not keys <= content.keys():
            raise ValueError(f"{file} was not written by `steelblocks train`")
        if file == self.record:  # a setting that the run's release did not have was at its default
            content["recipe"] = asdict(Recipe()) | content["recipe"]
        return content

    def write_split(self, dataset: Dataset) -> None:
        root = os.path.commonpath(dataset.folders)
        splits = {name: [s.path.relative_to(root).as_posix() for s in found] for name, found in dataset.splits.items()}
        write_json(self.path / "split.json", {"root": root, **splits, "problems": [*map(str, dataset.problems)]})

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)
        write_atomically(self.path / "history.csv", text.getvalue().encode())


def _backends_by_operation(device: torch.device) -> dict[str, str]:
    names = sorted(name.rpartition(".")[2] for name in sys.modules if name.startswith("steelblocks.ops."))
    operations = [name for name in names if hasattr(torch.ops.steelblocks, name)]
    return {
        name: (*backends.candidates(backends.choice.name, device.type, name), "reference")[0] for name in operations
    }


def describe_environment(processes: Processes) -> dict[str, Any]:
    device = processes.device
    versions = {"steelblocks": __version__, "python": platform.python_version()}
    return {
        "versions": versions | {module.__name__: module.__version__ for module in (torch, np, cv2)},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "processes": processes.count,
        "threads": torch.get_num_threads(),
        "backends": _backends_by_operation(device),
    }
