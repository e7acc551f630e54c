"""Collects the timings, and sets each ratio against its target."""

import json
from collections import defaultdict

import numpy as np

from steelblocks import backends
from steelblocks.bench import machine

OURS = "steelblocks"
QUANTILES = (0.1, 0.5, 0.9)
ROW = "{:<36}{:<20}{:>10}{:>10}{:>5}{:>9}{:>8}  {}"


class Report:
    def __init__(self, device):
        self.device = device
        self.versions = machine.versions("torchvision", "triton", "onnxruntime", "openvino", "nncf", "ultralytics")
        self.seconds = defaultdict(list)
        self.figures = defaultdict(dict)
        self.kernels = {}

    def add(self, case, contender, seconds, error, saved_bytes):
        """Turns of one contender at one case are pooled."""
        pooled = self.seconds[case, contender]
        pooled += seconds
        self.figures[case][contender] = {
            "milliseconds": dict(zip(map(str, QUANTILES), 1e3 * np.quantile(pooled, QUANTILES), strict=True)),
            "rounds": len(pooled),
            "error": error,
            "saved_bytes": saved_bytes,
        }

    def ratios(self, case):
        """A peer's median time, and its saved memory, over ours. There are none if our result was wrong."""
        if not (ours := self.figures[case].get(OURS)):
            return []
        rows = []
        for peer, theirs in self.figures[case].items():
            if peer != OURS:
                medians = ours["milliseconds"]["0.5"], theirs["milliseconds"]["0.5"]
                rows.append((peer, "ms", *medians, case.targets.get(peer)))
            if peer == "plain" and ours["saved_bytes"]:
                rows.append(
                    (peer, "MiB", ours["saved_bytes"] / 2**20, theirs["saved_bytes"] / 2**20, case.saved_target)
                )
        return [
            {"peer": peer, "unit": unit, "ours": mine, "theirs": other, "ratio": other / mine, "target": target}
            for peer, unit, mine, other, target in rows
        ]

    def results(self):
        cases = {
            case.name: {"shape": case.shape, "contenders": self.figures[case], "ratios": self.ratios(case)}
            for case in dict.fromkeys([*self.figures, *self.kernels])
        }
        for case, kernels in self.kernels.items():
            cases[case.name]["kernels"] = kernels
        device, backend = machine.describe(self.device), backends.choice.name
        return {"device": device, "backend": backend, "versions": self.versions, "cases": cases}

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self.results(), indent=1) + "\n")


def table(results):
    """The lines of a table of what `Report.results` gives; none if nothing of ours was timed."""
    rows = []
    for name, case in results["cases"].items():
        if list(case["contenders"]) == [OURS]:
            rows.append((name, "", f"{case['contenders'][OURS]['milliseconds']['0.5']:.3f}", "", "ms", "", "", ""))
        for row in case["ratios"]:
            ratio, target = row["ratio"], row["target"]
            verdict = ("", "") if target is None else (f"{target:g}x", "met" if ratio >= target else "MISSED")
            values = (f"{row['ours']:.3f}", f"{row['theirs']:.3f}", row["unit"], f"{ratio:.2f}x")
            rows.append((name, row["peer"], *values, *verdict))
    header = ("case", "peer", "ours", "peer", "", "ratio", "target", "")
    return rows and [results["device"], *(ROW.format(*row).rstrip() for row in (header, *rows))]
