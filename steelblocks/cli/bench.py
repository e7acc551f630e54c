"""Check and time each block on this machine, beside its PyTorch reference.

A row gives the largest relative error of the result and the gradients, the median time, and in training the memory
that autograd keeps. A wrong result gets no time, and the command then fails.
"""

import argparse

import torch

from steelblocks import use_backend
from steelblocks.bench import machine
from steelblocks.bench.cases import Case, cases
from steelblocks.bench.measure import SavedMemory, median_seconds
from steelblocks.bench.workload import Workload, WrongResultError

SECONDS_PER_FIGURE = 0.15
ROW = "{:<36}{:<16}{:>8}{:>10}{:>14}{:>10}{:>11}{:>15}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only the cases whose name contains one of these")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--batch-size", type=int, metavar="B", help="default: each case's own")


def _figures(case: Case, device: torch.device) -> list[str]:
    workload = Workload(case, device)
    ours, reference = workload.ours(), workload.step(workload.module, case.memory_format)
    saved, reference_saved = SavedMemory(), SavedMemory()
    with saved:
        answer = ours()
    error = workload.check(answer)
    seconds = median_seconds(ours, SECONDS_PER_FIGURE)
    with use_backend("reference"):
        with reference_saved:
            reference_seconds = median_seconds(reference, 0)
        if device.type == "cuda" or reference_seconds < 0.5:  # a slower call gains nothing from a warm-up
            reference_seconds = median_seconds(reference, SECONDS_PER_FIGURE)
    times = [f"{1e3 * seconds:.2f}", f"{1e3 * reference_seconds:.2f}", f"{reference_seconds / seconds:.1f}x"]
    memory = [f"{kept.bytes / 2**20:.1f}" if case.training else "" for kept in (saved, reference_saved)]
    return [f"{error:.0e}", *times, *memory]


def _chosen(args: argparse.Namespace, device: torch.device) -> list[Case]:
    table = cases(device)
    for name in args.names:
        if not any(name in case.name for case in table):
            labels = ", ".join(dict.fromkeys(case.label for case in table))
            raise ValueError(f"no case's name contains {name!r}; they start with {labels}")
    if args.batch_size is not None:
        if args.batch_size < 1:
            raise ValueError(f"--batch-size must be at least 1, got {args.batch_size}")
        table = [case.with_batch(args.batch_size) for case in table]
    return [case for case in table if not args.names or any(name in case.name for name in args.names)]


def run(args: argparse.Namespace) -> int:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch finds no CUDA device")
    device = torch.device(args.device) if args.device else machine.default_device()
    chosen, status = _chosen(args, device), 0
    print(f"{machine.describe(device)}; torch {torch.__version__}")
    print(ROW.format("case", "input", "error", "ms", "reference ms", "speed-up", "saved MiB", "reference MiB"))
    for case in chosen:
        try:
            row = ROW.format(case.name, "x".join(map(str, case.shape)), *_figures(case, device))
        except WrongResultError as error:
            row, status = f"WRONG {error}", 1
        except torch.OutOfMemoryError:
            row = f"{case.name:<36}does not fit in this device's memory; try a smaller --batch-size"
        print(row.rstrip(), flush=True)
    return status
