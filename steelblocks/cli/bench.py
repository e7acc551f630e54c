"""Check each block on this machine, and time it beside the fastest peer at hand.

A row gives the largest relative error of the result and the gradients, the median time, and in training the memory
that autograd keeps. The peers are the block in plain PyTorch and, where they are installed and apply, torchvision, ONNX
Runtime and OpenVINO. A row says so if the reference ran in place of a kernel. A case that is wrong, crashes or does not
fit gets no time, and the command then fails.
"""

import argparse

import torch

from steelblocks import backends
from steelblocks.bench import machine
from steelblocks.bench.cases import Case, cases
from steelblocks.bench.check import WrongResultError
from steelblocks.bench.measure import SavedMemory, median_seconds
from steelblocks.bench.peers import at_hand
from steelblocks.bench.workload import Step, Workload

SECONDS_PER_FIGURE = 0.15
ROW = "{:<36}{:<16}{:>8}{:>10}{:>15}{:>10}{:>10}{:>11}{:>15}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only the cases whose name contains one of these")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--batch-size", type=int, metavar="B", help="default: each case's own")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes")


def _fallbacks(served: dict[str, set[str]]) -> str:
    if all(names == {"reference"} for names in served.values()):
        return "  no kernel ran, only the reference"
    lost = [operation for _, operation in backends.failed if operation in served]
    return f"  the reference ran {', '.join(lost)}" if lost else ""


def _seconds(step: Step) -> float:
    first = median_seconds(step, 0)
    return first if first > 0.5 and not torch.cuda.is_initialized() else median_seconds(step, SECONDS_PER_FIGURE)


def _row(case: Case, device: torch.device, compile: bool) -> str:
    workload = Workload(case, device)
    ours, saved, reference_saved = workload.ours(), SavedMemory(), SavedMemory()
    with backends.recording() as served, saved:
        answer = ours()
    # A later call takes another path than the first: its launches are planned, or replayed.
    error = max(workload.check(answer), workload.check(ours()), workload.check(ours()))
    seconds = median_seconds(ours, SECONDS_PER_FIGURE)
    reference = backends.use_backend("reference")(workload.step(workload.module, case.memory_format))
    if case.training:
        with reference_saved:
            reference()
    times = {"PyTorch": _seconds(reference)}
    for name, step in at_hand(workload, compile):
        times[name] = _seconds(step)
    peer = min(times, key=times.__getitem__)
    cells = [f"{1e3 * seconds:.2f}", peer, f"{1e3 * times[peer]:.2f}", f"{times[peer] / seconds:.1f}x"]
    memory = [f"{kept.bytes / 2**20:.1f}" if case.training else "" for kept in (saved, reference_saved)]
    row = ROW.format(case.name, "x".join(map(str, case.shape)), f"{error:.0e}", *cells, *memory)
    return row.rstrip() + _fallbacks(served)


def _failure(case: Case, error: Exception) -> str:
    if isinstance(error, WrongResultError):
        return f"WRONG {error}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"UNCHECKED {case.name}: it does not fit in this device's memory; try a smaller --batch-size"
    first_line = str(error).strip().partition("\n")[0]
    return f"CRASHED {case.name}: {type(error).__name__}: {first_line}"


def _is_usable(device: torch.device) -> bool:
    """After a fault, CUDA refuses all further work from the process."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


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
    print(ROW.format("case", "input", "error", "ms", "fastest peer", "its ms", "speed-up", "saved MiB", "PyTorch MiB"))
    for index, case in enumerate(chosen, 1):
        try:
            row = _row(case, device, args.compile)
        except Exception as error:
            row, status = _failure(case, error), 1
        print(row, flush=True)
        if status and chosen[index:] and not _is_usable(device):
            print("UNCHECKED, since that fault ends this process's use of the GPU:", *(c.name for c in chosen[index:]))
            break
    return status
