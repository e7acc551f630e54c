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
        self.versions = machine.versions("torchvision", "triton", "onnxruntime", "ultralytics")
        self.seconds = defaultdict(list)
        self.figures = defaultdict(dict)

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
                rows.append(
                    (peer, "ms", ours["milliseconds"]["0.5"], theirs["milliseconds"]["0.5"], case.targets[peer])
                )
            if peer == "plain" and ours["saved_bytes"]:
                rows.append(
                    (peer, "MiB", ours["saved_bytes"] / 2**20, theirs["saved_bytes"] / 2**20, case.saved_target)
                )
        return [
            {"peer": peer, "unit": unit, "ours": mine, "theirs": other, "ratio": other / mine, "target": target}
            for peer, unit, mine, other, target in rows
        ]

    def write(self, path):
        results = {
            "device": machine.describe(self.device),
            "backend": backends.choice.name,
            "versions": self.versions,
            "cases": {
                case.name: {"shape": case.shape, "contenders": figures, "ratios": self.ratios(case)}
                for case, figures in self.figures.items()
            },
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")

    def table(self):
        rows = []
        for case, figures in self.figures.items():
            if list(figures) == [OURS]:
                rows.append((case.name, "", f"{figures[OURS]['milliseconds']['0.5']:.3f}", "", "ms", "", "", ""))
            for row in self.ratios(case):
                ratio, target = row["ratio"], row["target"]
                verdict = ("", "") if target is None else (f"{target:g}x", "met" if ratio >= target else "MISSED")
                values = (f"{row['ours']:.3f}", f"{row['theirs']:.3f}", row["unit"], f"{ratio:.2f}x")
                rows.append((case.name, row["peer"], *values, *verdict))
        header = ("case", "peer", "ours", "peer", "", "ratio", "target", "")
        return rows and [machine.describe(self.device), *(ROW.format(*row).rstrip() for row in (header, *rows))]
