"""The two files of a run, which are current after every case: a log to read, and JSON for benchmarks/results."""

import collections
import json
import threading
import time

from benchmarks.report import table

DETAIL_LINES = 30  # from each end of a failure's text
FINE = ("passed", "skipped")


def _shortened(text):
    lines = [line[:300] for line in text.strip().splitlines()]
    if len(lines) > 2 * DETAIL_LINES:
        lines[DETAIL_LINES:-DETAIL_LINES] = ["..."]
    return "".join(f"    {line}\n" for line in lines)


class Results:
    """
    Args:
        earlier: JSON files of other runs. Those from the same device say what has been measured.
        kernels: The kernels that the benchmarks should launch between them.
    """

    def __init__(self, folder, device, commit, earlier=(), kernels=()):
        self.log, self.json, self.kernels = folder / "gpu_check.txt", folder / "gpu_check.json", kernels
        self.lock, self.start = threading.Lock(), time.monotonic()
        self.checks, self.cases = collections.defaultdict(dict), {}
        self.content = {"device": device, "backend": "auto", "commit": commit, "cases": self.cases}
        self.measured = {
            (suite, name)
            for run in (json.loads(path.read_text()) for path in earlier)
            if run["device"] == device
            for suite, verdicts in run.get("checks", {}).items()
            for name, verdict in verdicts.items()
            if verdict == "passed"
        }
        self.log.write_text(f"steelblocks {commit} on {device}, {time.asctime(time.gmtime())} UTC\n")

    def was_measured(self, suite, name):
        return (suite, name) in self.measured

    def _write(self, text=""):
        with self.log.open("a") as log:
            log.write(text)
        partial = self.json.with_suffix(".partial")
        partial.write_text(json.dumps(self.content | {"checks": self.checks}, indent=1) + "\n")
        partial.replace(self.json)

    def expect(self, suite, items):
        with self.lock:
            for item in items:
                self.checks[suite].setdefault(item.id, "not reached")

    def add(self, suite, name, outcome, seconds=0.0):
        verdict = outcome.verdict.upper() if outcome.is_failure else outcome.verdict
        line = f"{time.monotonic() - self.start:4.0f} s  {verdict:<8}{seconds:6.1f} s  {suite}: {name}\n"
        with self.lock:
            self.checks[suite][name] = outcome.verdict
            self._write(line + _shortened(outcome.detail))

    def add_figures(self, report):
        """Merges what `pytest benchmarks --results` wrote. A ratio keeps the two times that it was made from."""
        with self.lock:
            self.content["versions"] = report["versions"]
            for name, new in report["cases"].items():
                old = self.cases.get(name, new)
                ratios = {(row["peer"], row["unit"]): row for row in (*old["ratios"], *new["ratios"])}
                merged = {"contenders": old["contenders"] | new["contenders"], "ratios": list(ratios.values())}
                self.cases[name] = old | new | merged
            self._write()

    def _kernel_rows(self):
        """A case is profiled only once its answer has been checked, so a time is also a verdict."""
        for kernel in self.kernels:
            times = [
                (found["microseconds"] / found["launches"], name)
                for name, case in self.cases.items()
                if (found := case.get("kernels", {}).get(kernel))
            ]
            longest = "passed {:>9.1f} µs a launch in {}".format(*max(times)) if times else "NOT TIMED"
            yield f"{kernel:<28}{longest}"

    def finish(self):
        """Appends the summary, and gives it. Its last line is "PASSED" only if every case was reached and passed."""
        rows, counts, failures = list(self._kernel_rows()), [], []
        for suite, verdicts in self.checks.items():
            tally = collections.Counter(verdicts.values())
            counts.append(f"{suite}: {', '.join(f'{count} {verdict}' for verdict, count in tally.items())}")
            failures += [
                f"{verdict.upper()} {suite}: {name}"
                for name, verdict in verdicts.items()
                if verdict not in (*FINE, "not reached", "crowded")
            ]
        is_whole = all(verdict in FINE for verdicts in self.checks.values() for verdict in verdicts.values())
        is_whole &= not any(row.endswith("NOT TIMED") for row in rows)
        verdict = "FAILED" if failures else "PASSED" if is_whole else "INCOMPLETE"
        summary = "\n".join([*table(self.content), "", *rows, "", *failures[:30], *counts, verdict])
        with self.lock:
            self._write(f"\n{summary}\n")
        return summary
