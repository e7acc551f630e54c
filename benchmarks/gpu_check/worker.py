"""A pytest process that runs one case at a time, and is ended by its first failure: a CUDA fault poisons a process."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Event

from benchmarks.gpu_check.plugin import ADDRESS, Item, Outcome

POLL_SECONDS = 0.1
SANITIZER_REPORT = re.compile(r"^={9} (Invalid|Error|Internal Sanitizer Error|Warning: Race)", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Suite:
    """Cases that share a pytest command.

    Attributes:
        wants: Chooses among the items that pytest collects.
        rank: Items of a lower rank go first.
        lanes: How many workers start on this suite. When it is done they go on to the next.
        after: Set once the suite may start.
        launcher: A command to run pytest under.
        patience: The seconds that a case may pass without ending or compiling a kernel.
    """

    name: str
    paths: Sequence[str]
    options: Sequence[str] = ()
    wants: Callable[[Item], bool] = lambda item: True
    rank: Callable[[Item], int] = lambda item: 0
    lanes: int = 0
    after: Event | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    launcher: Sequence[str] = ()
    patience: float = 90


class OutOfTimeError(Exception):
    """The stage ended before the case did, which says nothing about the case."""


class WorkerLostError(Exception):
    def __init__(self, outcome):
        self.outcome = outcome


def kill_group(process):
    """Ends a process that was started in a session of its own, with its children."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
        process.wait(2)


class Worker:
    """Starts at once, in the background. Once `stop` is set, whatever waits for it raises OutOfTimeError."""

    def __init__(self, suite, stop):
        self.suite, self.stop, self.connection, self.collection = suite, stop, None, None
        self.scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.log, self.log_read, self.is_idle = Path(self.scratch.name, "log"), 0, False
        self.listener, address = socket.socket(socket.AF_UNIX), str(self.log.with_name("socket"))
        self.listener.bind(address)
        self.listener.listen()
        command = [*suite.launcher, sys.executable, "-u", "-m", "pytest", "-p", "benchmarks.gpu_check.plugin"]
        command += ["-qs", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={self.log.with_name('tmp')}"]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, *suite.options, *suite.paths],
                env=os.environ | dict(suite.environment) | {ADDRESS: address},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.collection and self.process.poll() is None:  # a launcher may have given it a group of its own
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.collection.pid, signal.SIGKILL)
        kill_group(self.process)
        for resource in filter(None, (self.connection, self.listener)):
            resource.close()
        self.scratch.cleanup()

    def _new_output(self):
        output = self.log.read_bytes()[self.log_read :]
        self.log_read += len(output)
        return output.decode(errors="replace")

    def _end(self, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def _crash(self):
        self._end(2)
        return WorkerLostError(Outcome("crashed", f"status {self.process.returncode}\n{self._new_output()}"))

    def _wait_for(self, source, patience):
        deadline = time.monotonic() + patience
        while not wait([source], POLL_SECONDS):
            if self.stop.is_set():
                raise OutOfTimeError
            if self.process.poll() is not None:
                raise self._crash()
            if time.monotonic() > deadline:
                with contextlib.suppress(ProcessLookupError):  # it then prints its threads' stacks
                    os.kill(self.collection.pid if self.collection else self.process.pid, signal.SIGTERM)
                self._end(2)
                raise WorkerLostError(Outcome("hung", f"silent for {patience:g} s\n{self._new_output()}"))

    def _receive(self, patience):
        while not self.stop.is_set():
            self._wait_for(self.connection, patience)
            try:
                if (message := self.connection.recv()) is not None:
                    return message
            except (EOFError, OSError):
                raise self._crash() from None
        raise OutOfTimeError

    def collect(self):
        """Waits until the process is ready, and gives what it found. Raises WorkerLostError if it never is."""
        if self.collection is None:
            patience = max(self.suite.patience, 120)
            self._wait_for(self.listener, patience)
            self.connection = Connection(self.listener.accept()[0].detach())
            self.collection, self.is_idle = self._receive(patience), True
        return self.collection

    def run(self, item):
        """The case's outcome. Another may follow only if `is_idle`."""
        self.is_idle = False
        try:
            with contextlib.suppress(OSError):  # a dead process shows when it is read
                self.connection.send(item.id)
            outcome = self._receive(self.suite.patience)
        except WorkerLostError as error:
            return error.outcome
        if SANITIZER_REPORT.search(output := self._new_output()):
            outcome = Outcome("failed", f"{output}\n{outcome.detail}")
        self.is_idle = not outcome.is_failure
        return outcome

    def finish(self):
        """Lets a launcher print what it has held back. Raises WorkerLostError if that is an error."""
        if self.is_idle and self.suite.launcher:
            with contextlib.suppress(OSError):
                self.connection.send(None)
            self._end(3)
            if SANITIZER_REPORT.search(output := self._new_output()):
                raise WorkerLostError(Outcome("failed", output))
