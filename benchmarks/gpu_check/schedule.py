"""Which case runs when: checks side by side on every core, and timings one at a time on an idle machine."""

import collections
import contextlib
import json
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check.plugin import Outcome
from benchmarks.gpu_check.worker import POLL_SECONDS, OutOfTimeError, Worker, WorkerLostError

RERUNS = 8  # for each suite: more would tell nothing new, and take the other cases' time
SHORT_OF_MEMORY = re.compile(r"out of memory|free GPU memory|ALLOC_FAILED")


def _only(suite, items, **changes):
    """The suite, collecting no file that these items do not need."""
    return replace(suite, paths=list(dict.fromkeys(item.path for item in items)), **changes)


class Schedule:
    """Every method returns soon after `stop` is set. What it has not finished stays to be done."""

    def __init__(self, results, processes):
        self.results, self.processes, self.lock = results, processes, threading.Lock()
        self.collected, self.pending, self.crowded = {}, {}, []
        self.reruns = collections.Counter()

    def check(self, suites, stop):
        """Runs the suites' cases in parallel, those that have never passed on this device first."""
        starts = sorted((lane, index) for index, suite in enumerate(suites) for lane in range(suite.lanes))
        orders = [[*suites[index:], *suites[:index]] for _, index in starts[: self.processes]]
        with ThreadPoolExecutor(len(orders)) as lanes:
            list(lanes.map(lambda order: [self._drain(suite, stop) for suite in order], orders))

    def _drain(self, suite, stop):
        while suite.after and not suite.after.wait(POLL_SECONDS) and not stop.is_set():
            pass
        with self._reporting_loss(suite):
            while not stop.is_set() and self.pending.get(suite.name, True):
                with self.lock:
                    needed = _only(suite, self.collected[suite.name]) if suite.name in self.collected else suite
                with Worker(needed, stop) as worker:
                    failure = self._feed(worker, self._queue(suite, worker.collect()))
                if failure:
                    self._rerun(suite, failure, stop)

    @contextlib.contextmanager
    def _reporting_loss(self, suite):
        try:
            yield
        except WorkerLostError as error:
            self.results.add(suite.name, "the process", error.outcome)
        except OutOfTimeError:
            pass

    def _queue(self, suite, collection):
        with self.lock:
            if suite.name not in self.pending:
                for path, outcome in collection.errors.items():
                    self.results.add(suite.name, path, outcome)
                items = [item for item in collection.items if suite.wants(item)]
                if not items:
                    self.results.add(suite.name, "the process", Outcome("failed", "it collects no case"))
                items.sort(key=lambda item: (self.results.was_measured(suite.name, item.id), suite.rank(item)))
                self.results.expect(suite.name, items)
                self.collected[suite.name], self.pending[suite.name] = collection.items, collections.deque(items)
            return self.pending[suite.name]

    def _feed(self, worker, queue):
        """Runs items until one ends the worker. Gives that one, if it has failed."""
        while worker.is_idle:
            try:
                item = queue.popleft()
            except IndexError:
                worker.finish()
                break
            start = time.monotonic()
            try:
                outcome = worker.run(item)
            except OutOfTimeError:
                queue.appendleft(item)
                raise
            if SHORT_OF_MEMORY.search(outcome.detail):
                outcome = outcome._replace(verdict="crowded")
                self.crowded.append((worker.suite, item))
            self.results.add(worker.suite.name, item.id, outcome, time.monotonic() - start)
            if outcome.is_failure:
                return item
        return None

    def _alone(self, suite, item, stop):
        with self._reporting_loss(suite), Worker(_only(suite, [item]), stop) as worker:
            worker.collect()
            start, outcome = time.monotonic(), worker.run(item)
            self.results.add(suite.name, item.id, outcome, time.monotonic() - start)

    def _rerun(self, suite, item, stop):
        """With each launch waited for, a traceback ends at the kernel that faults or hangs."""
        self.reruns[suite.name] += 1
        if self.reruns[suite.name] <= RERUNS:
            environment = {**suite.environment, "CUDA_LAUNCH_BLOCKING": "1"}
            self._alone(replace(suite, name=f"{suite.name}, blocking rerun", environment=environment), item, stop)

    def check_crowded(self, stop):
        """Runs, one at a time, the cases that found too little of the GPU's memory free."""
        while self.crowded and not stop.is_set():
            self._alone(*self.crowded.pop(0), stop)

    def time(self, suite, groups, stop):
        """Times each group of benchmarks in a fresh process, those that have never been timed on this device first.

        A wave of processes starts together, and all are ready and asleep before the first is timed.
        """
        groups = sorted(groups, key=lambda items: all(self.results.was_measured(suite.name, i.id) for i in items))
        failures = []
        with tempfile.TemporaryDirectory() as folder:
            figures = Path(folder, "figures.json")
            timed = replace(suite, options=[*suite.options, f"--results={figures}"])
            while groups and not stop.is_set():
                wave, groups = groups[: self.processes], groups[self.processes :]
                with contextlib.ExitStack() as stack:
                    workers = [stack.enter_context(Worker(_only(timed, items), stop)) for items in wave]
                    for worker in workers:
                        with self._reporting_loss(suite):
                            worker.collect()
                    for worker, items in zip(workers, wave, strict=True):
                        if worker.is_idle:
                            with self._reporting_loss(suite):
                                self._time_group(worker, collections.deque(items), figures, failures)
        for item in failures:
            if not stop.is_set():
                self._rerun(replace(suite, options=[*suite.options, "--benchmark-disable"]), item, stop)

    def _time_group(self, worker, queue, figures, failures):
        while queue:
            with worker:
                worker.collect()
                while queue and worker.is_idle:
                    item, start = queue.popleft(), time.monotonic()
                    outcome = worker.run(item)
                    self.results.add(worker.suite.name, item.id, outcome, time.monotonic() - start)
                    if outcome.verdict == "passed":
                        self.results.add_figures(json.loads(figures.read_text()))
                    elif outcome.is_failure:
                        failures.append(item)
                        queue = collections.deque(other for other in queue if other.case != item.case)
            if queue:
                worker = Worker(worker.suite, worker.stop)
