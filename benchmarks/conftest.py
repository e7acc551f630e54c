import os
import time
from pathlib import Path

import pytest
import torch

from benchmarks.profiling import kernel_times
from benchmarks.report import Report, table
from steelblocks.bench import machine
from steelblocks.cli._memory import keep_freed_memory

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")

DEVICE = machine.default_device()
SECONDS_PER_TURN, WARM_UP_SECONDS = (0.2, 0.05) if DEVICE.type == "cuda" else (0.5, 0.1)
REPORT = pytest.StashKey[Report]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, default=Path("build/benchmarks.json"), help="the results file to write")


def pytest_configure(config):
    config.stash[REPORT] = Report(DEVICE)
    if DEVICE.type == "cuda":  # loads cuDNN now, while gpu_check's processes start side by side
        torch.nn.Conv2d(8, 8, 3).to(DEVICE)(torch.ones(1, 8, 8, 8, device=DEVICE)).sum().backward()
        torch.cuda.synchronize()


def pytest_collection_modifyitems(items):
    """The detectors change the allocator for good, and the profiler slows every later launch, so they go last."""
    items.sort(key=lambda item: ("profile" in item.fixturenames, "steady_allocator" in item.fixturenames))


@pytest.fixture(autouse=True)
def _tuned_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


@pytest.fixture(scope="session")
def steady_allocator():
    """Page faults otherwise move a ratio by up to a third."""
    keep_freed_memory()


@pytest.fixture
def record_times(request):
    """Adds a contender's checked times at a case to the report."""

    def record_times(case, contender, seconds, error, saved_bytes=None):
        report = request.config.stash[REPORT]
        report.add(case, contender, seconds, error, saved_bytes)
        report.write(request.config.getoption("results"))  # a run that is cut short keeps what it has

    return record_times


@pytest.fixture
def record(benchmark, record_times):
    """Times a step that has been checked, as one contender's turn at a case."""

    def record(case, contender, step, error, saved_bytes=None):
        if benchmark.disabled:
            benchmark(step)
            return
        time.sleep(0.1 * (DEVICE.type == "cpu"))  # the last contender's idle threads spin
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < WARM_UP_SECONDS:
            step()
            calls += 1
        rounds = int(SECONDS_PER_TURN * calls / (time.perf_counter() - start))
        benchmark.group = case.name
        benchmark.pedantic(step, rounds=max(rounds, 2))
        record_times(case, contender, benchmark.stats.stats.data, error, saved_bytes)

    return record


@pytest.fixture
def profile(request):
    """Adds each kernel's time in a step that has been checked to the report."""

    def profile(case, step):
        report = request.config.stash[REPORT]
        report.kernels[case] = kernel_times(step, DEVICE)
        assert report.kernels[case], "the profiler saw nothing"
        report.write(request.config.getoption("results"))

    return profile


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    yield
    if lines := table(config.stash[REPORT].results()):
        terminalreporter.section(f"ratios against targets, also in {config.getoption('results')}")
        for line in lines:
            terminalreporter.line(line)
