"""gpu_check's supervision, on planted faults. The workers are real processes, but import no torch."""

import json
import os
import threading
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import plan
from benchmarks.gpu_check.plugin import Item
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.schedule import Schedule
from benchmarks.gpu_check.worker import Suite
from steelblocks import backends

PLANTED = """
import json, os, pathlib, time, warnings
from types import SimpleNamespace

import pytest

def test_before(): pass
def test_crash(): os.abort()
def test_hang(): "CUDA_LAUNCH_BLOCKING" in os.environ or time.sleep(60)
def test_fallback(): warnings.warn("steelblocks runs pixel_mlp in plain PyTorch")
def test_sanitizer(): print("========= Invalid __global__ read of size 4 bytes")
def test_memory(): pytest.skip("needs 32 GiB of free GPU memory") if not os.path.exists("freed") else None
def test_after(): assert "test_crash" in pathlib.Path("gpu_check.txt").read_text()

@pytest.mark.parametrize("contender", ["steelblocks", "plain"])
@pytest.mark.parametrize("case", [SimpleNamespace(label="x", name=n) for n in ("bad", "good")], ids=["bad", "good"])
def test_timed(case, contender, request):
    assert case.name == "good"
    kernels = {"_seen": {"launches": 2, "microseconds": 7}}
    cases = {case.name: {"contenders": {contender: os.getpid()}, "ratios": [], "kernels": kernels}}
    pathlib.Path(request.config.getoption("results")).write_text(json.dumps({"versions": {}, "cases": cases}))
"""
OPTIONS = """
def pytest_addoption(parser):
    parser.addoption("--results")
    parser.addoption("--benchmark-disable", action="store_true")
"""
ENVIRONMENT = plan.ENVIRONMENT | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture
def schedule(tmp_path, monkeypatch):
    """Earlier runs passed `test_before` on this device, and `test_crash` on another."""
    monkeypatch.chdir(tmp_path)
    Path("test_planted.py").write_text(PLANTED)
    Path("conftest.py").write_text(OPTIONS)
    for device, test in (("here", "before"), ("elsewhere", "crash")):
        checks = {"planted": {f"test_planted.py::test_{test}": "passed"}}
        Path(f"{device}.json").write_text(json.dumps({"device": device, "checks": checks}))
    return Schedule(Results(tmp_path, "here", "", tmp_path.glob("*here.json"), ["_seen", "_unseen"]), 2)


def planted(*options, **settings):
    return Suite("planted", ["test_planted.py"], options, lanes=1, environment=ENVIRONMENT, **settings)


def verdicts(suite):
    found = json.loads(Path("gpu_check.json").read_text())["checks"][suite]
    return {name.partition("::test_")[2]: verdict for name, verdict in found.items()}


def test_a_crash_or_a_hang_costs_one_case(schedule):
    schedule.check([planted("-k", "not timed", patience=2)], threading.Event())
    failures = {"crash": "crashed", "hang": "hung", "fallback": "failed", "sanitizer": "failed"}
    expected = failures | {"memory": "crowded", "after": "passed", "before": "passed"}
    assert list(verdicts("planted").items()) == list(expected.items())
    assert verdicts("planted, blocking rerun") == failures | {"hang": "passed"}
    assert "in test_hang" in Path("gpu_check.txt").read_text()
    Path("freed").touch()
    schedule.check_crowded(threading.Event())
    assert verdicts("planted")["memory"] == "passed"
    assert schedule.results.finish().endswith("\nFAILED")


def test_a_case_that_the_deadline_cuts_short_is_left_for_later(schedule):
    stop, suite = threading.Event(), planted("-k", "hang")

    def stop_once_it_runs():
        while schedule.pending.get("planted", True):
            time.sleep(0.02)
        stop.set()

    threading.Thread(target=stop_once_it_runs, daemon=True).start()
    schedule.check([suite], stop)
    assert schedule.results.finish().endswith("planted: 1 not reached\nINCOMPLETE")
    assert len(schedule.pending["planted"]) == 1


def test_the_plan_knows_the_real_warning_and_the_real_kernels(monkeypatch):
    monkeypatch.setattr(backends, "failed", {})
    with pytest.warns(backends.FallbackWarning) as caught:
        backends.give_up("triton", "no operation", backends.KernelError("planted for gpu_check"))
    assert str(caught[0].message).startswith(plan.FALLBACKS)
    names = plan.kernel_names(Path(__file__).parents[2] / "kernels")
    assert "_epilogue" in names
    assert len(set(names)) == len(names), "the profiler could not tell two kernels apart"


def test_a_process_that_cannot_start_is_a_failure(schedule):
    schedule.check([planted("--no-such-option")], threading.Event())
    assert "CRASHED planted: the process" in schedule.results.finish()


def test_timing_goes_on_in_a_new_process_without_the_case_that_failed(schedule):
    items = [
        Item(f"test_planted.py::test_timed[{case}-{contender}]", "block", case, contender)
        for case in ("bad", "good")
        for contender in ("steelblocks", "plain")
    ]
    schedule.time(planted(), [items], threading.Event())
    assert list(verdicts("planted").values()) == ["failed", "passed", "passed"]
    assert list(verdicts("planted, blocking rerun")) == ["timed[bad-steelblocks]"]
    (pid,) = set(schedule.results.cases["good"]["contenders"].values())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    rows = [" ".join(row.split()) for row in schedule.results.finish().splitlines()]
    assert {"_seen passed 3.5 µs a launch in good", "_unseen NOT TIMED"} <= set(rows)


def test_what_failed_is_not_timed_and_what_has_still_to_compile_waits():
    def item(test, case, contender, path=plan.BLOCKS):
        return Item(f"{path}::test_{test}[{case}-{contender}]", case, case, contender)

    a, a_plain, a_compiled = (item("block", "a", contender) for contender in ("steelblocks", "plain", "compiled"))
    bad, late, profile = (
        item("block", "b", "steelblocks"),
        item("block", "c", "steelblocks"),
        item("profile", "a", "steelblocks"),
    )
    detector, way = (
        item("training", "d", "steelblocks", plan.DETECTORS),
        item("module", "e", "steelblocks", plan.WAYS_IN),
    )
    checks = {x.id: "passed" for x in (a, a_compiled, detector, way)} | {bad.id: "hung", late.id: "not reached"}
    items = [profile, a, a_plain, a_compiled, bad, item("block", "b", "plain"), late, detector, way]
    assert plan.timing_rounds(items, checks) == [
        [[detector], [a, a_plain, profile]],
        [[late], [a, a_compiled]],
        [[way]],
    ]
