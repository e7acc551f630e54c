"""Show versions, the back ends that can run here, and why the others cannot."""

import argparse
import importlib

import torch

from steelblocks import backends
from steelblocks.bench import machine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _status(backend: str) -> str:
    if reason := backends.missing_reason(backend):
        return f"not available: {reason}"
    reasons = {index: backends.device_reason(backend, index) for index in range(torch.cuda.device_count())}
    if lost := [f"not available on cuda:{index}: {reason}" for index, reason in reasons.items() if reason]:
        return "; ".join(["available"] * (len(lost) < len(reasons)) + lost)
    if backend == "cpu":
        return f"available ({importlib.import_module(backends.PACKAGES[backend]).INSTRUCTION_SET})"
    return "available"


def run(args: argparse.Namespace) -> None:
    gpus = {
        f"cuda:{index}": machine.describe(torch.device("cuda", index)) for index in range(torch.cuda.device_count())
    }
    sections = {
        "Versions": machine.versions("numpy", "triton", "torchvision"),
        "Devices": {"cpu": machine.describe(torch.device("cpu")), **gpus},
        f"Back ends (chosen: {backends.choice.name})": {
            name: _status(name) for name in backends.NAMES if name != "auto"
        },
    }
    for title, rows in sections.items():
        print(title)
        for name, value in rows.items():
            print(f"  {name:<13}{value}")
