"""The worker's side: a pytest plugin that collects once, and then runs each case that it is sent."""

import faulthandler
import importlib.util
import os
import signal
import sys
import threading
from multiprocessing.connection import Client
from typing import NamedTuple

import pytest

ADDRESS = "GPU_CHECK_ADDRESS"


class Item(NamedTuple):
    """A pytest item. A benchmark's also has its case's label and name, and its contender."""

    id: str
    label: str | None = None
    case: str | None = None
    contender: str | None = None

    @property
    def path(self):
        return self.id.partition("::")[0]


class Outcome(NamedTuple):
    verdict: str  # passed, skipped, failed, crashed, hung, or crowded: other processes had the GPU's memory
    detail: str = ""

    @property
    def is_failure(self):
        return self.verdict in ("failed", "crashed", "hung")


class Collection(NamedTuple):
    pid: int
    items: list[Item]
    errors: dict[str, Outcome]  # for each file that could not be imported


def _describe(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "contender" not in parameters:
        return Item(item.nodeid)
    return Item(item.nodeid, parameters["case"].label, parameters["case"].name, parameters["contender"])


def _outcome(reports):
    if failures := [report.longreprtext for report in reports if report.failed]:
        return Outcome("failed", failures[0])
    skips = [report.longreprtext for report in reports if report.skipped]
    return Outcome("skipped", skips[0]) if skips else Outcome("passed")


def _cuda():
    """`torch.cuda`, if this process has used the device."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


class Steering:
    def __init__(self, address):
        self.connection, self.sending = Client(address), threading.Lock()
        self.reports, self.errors = [], {}

    def send(self, message):
        with self.sending:  # backward passes compile in threads of their own
            self.connection.send(message)

    def pytest_collectreport(self, report):
        if report.failed:
            text = report.longreprtext
            missing = text.rpartition("ModuleNotFoundError: No module named '")[2]
            is_optional = missing.startswith(("ultralytics", "pycocotools"))
            self.errors[report.nodeid] = Outcome("skipped" if is_optional else "failed", text)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        yield
        if cuda := _cuda():
            cuda.synchronize()  # so that a fault is raised in the case that made it

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if "torch" in sys.modules and importlib.util.find_spec("triton"):
            # A case that keeps compiling kernels is slow, but has not hung.
            importlib.import_module("triton").knobs.compilation.listener = lambda **_: self.send(None)
        items = {item.nodeid: item for item in session.items}
        self.send(Collection(os.getpid(), [*map(_describe, session.items)], self.errors))
        while name := self.connection.recv():
            self.reports.clear()
            session.config.hook.pytest_runtest_protocol(item=items[name], nextitem=None)
            outcome = _outcome(self.reports)
            if not outcome.is_failure and (cuda := _cuda()):
                cuda.empty_cache()
            self.send(outcome)
        return True


def pytest_configure(config):
    faulthandler.register(signal.SIGTERM, sys.__stderr__, chain=True)  # shows where a case hangs
    config.pluginmanager.register(Steering(os.environ.pop(ADDRESS)), "gpu_check_steering")
