"""Builds the native modules in the current folder, checks every kernel, and times every benchmark."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_check import plan
from benchmarks.gpu_check.plugin import Outcome
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.schedule import Schedule
from benchmarks.gpu_check.worker import POLL_SECONDS, kill_group
from steelblocks.bench import machine

CHECKS_SHARE = 0.5  # of the time, at most, before the timings start
CLOSING_SECONDS = 12  # to start this process, end the workers and write the summary


def run_command(results, name, command, stop, is_shown=False):
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            results.add("setup", name, Outcome("failed", str(error)))
            return False
        while process.poll() is None and not stop.wait(POLL_SECONDS):
            pass
        kill_group(process)
        log.seek(0)
        has_passed, output = process.returncode == 0, log.read().decode(errors="replace")
    outcome = Outcome("passed", output * is_shown) if has_passed else Outcome("failed", output or "out of time")
    results.add("setup", name, outcome, time.monotonic() - start)
    return has_passed


def build(results, part, options, stop):
    """The module is moved into place whole, since workers are already importing the package."""
    folder = Path("build", part).resolve()
    options = [f"-DSTEELBLOCKS_PART={part}", f"-DPython_EXECUTABLE={sys.executable}", *options]
    configure = ["cmake", "-B", folder, "-G", "Ninja", f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}", *options]
    if run_command(results, f"configure {part}", configure, stop):
        run_command(results, f"build {part}", ["cmake", "--build", folder, "--parallel", "4"], stop)
    for module in folder.glob("*.so"):
        module.replace(Path("steelblocks", module.name))


def set_up(results, built, stop):
    isa = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")
    try:
        with ThreadPoolExecutor() as pool:
            parts = {"cpu": [f"-DSTEELBLOCKS_ISAS={isa}"], "cuda": []}
            list(pool.map(lambda part: build(results, part, parts[part], stop), parts))
    finally:
        built.set()
    run_command(results, "info", [sys.executable, "-m", "steelblocks", "info"], stop, is_shown=True)


def set_after(seconds):
    event = threading.Event()
    timer = threading.Timer(seconds, event.set)
    timer.daemon = True
    timer.start()
    return event


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where gpu_check.txt and gpu_check.json go")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--commit", required=True)
    parser.add_argument("--wheels", type=Path, help="installed into ./site")
    args = parser.parse_args()
    first_stop, stop = set_after(CHECKS_SHARE * args.seconds), set_after(args.seconds - CLOSING_SECONDS)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: (first_stop.set(), stop.set()))

    device, earlier = machine.default_device(), Path("benchmarks/results").glob("*.json")
    results = Results(args.folder, machine.describe(device), args.commit, earlier, plan.kernel_names())
    if device.type != "cuda":
        results.add("setup", "device", Outcome("failed", "torch finds no CUDA device, so this is a rehearsal"))
    if not shutil.which("compute-sanitizer"):
        results.add("setup", "compute-sanitizer", Outcome("failed", "it is not on the PATH"))
    capability = torch.cuda.get_device_capability() if device.type == "cuda" else (9, 0)
    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*capability)
    if args.wheels:
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-deps",
            "--no-compile",
            "--target",
            "site",
        ]
        run_command(results, "wheels", [*install, *args.wheels.glob("*.whl")], first_stop)

    built, schedule = threading.Event(), Schedule(results, len(os.sched_getaffinity(0)))
    suites, setup = plan.suites(built), threading.Thread(target=set_up, args=(results, built, first_stop))
    setup.start()
    schedule.check(suites, first_stop)
    setup.join()

    rounds = plan.timing_rounds(schedule.collected.get("benchmarks", []), results.checks["benchmarks"])
    results.expect(plan.TIMING.name, [item for groups in rounds for items in groups for item in items])
    essential, compiled, ways_in = rounds
    schedule.time(plan.TIMING, essential, stop)
    schedule.check_crowded(stop)
    schedule.time(plan.TIMING, compiled, stop)
    schedule.check(suites, stop)
    schedule.check_crowded(stop)
    schedule.time(plan.TIMING, ways_in, stop)

    summary = results.finish()
    print(summary)
    return 0 if summary.endswith("PASSED") else 1


if __name__ == "__main__":
    sys.exit(main())
