"""Prints the benchmark page's tables for a CPU, in Markdown, from a results file.

python -m benchmarks.tables benchmarks/results/amd-epyc-zen5.json
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks.chart import GROUPS, PEERS, times

NAMES = PEERS | {"torchvision": "torchvision", "openvino_int8": "OpenVINO INT8", "reference": "our reference"}
BLOCKS, DETECTORS = GROUPS.values()
WAYS = {"function": "deform_conv2d", "dlka": "DLKA", "lwga": "LWGA", "stem": "SobelStem", "repconv": "RepConv"}


def _milliseconds(value):
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _timings(case):
    """The reference back end counts only where there is no other peer."""
    rows = [row for row in case["ratios"] if row["unit"] == "ms"]
    return [row for row in rows if row["peer"] != "reference"] or rows


def _row(title, case, eager=None):
    """With `eager`, the speed-up over that peer follows."""
    rows = _timings(case)
    best = min(rows, key=lambda row: row["theirs"])
    cells = [title, "×".join(map(str, case["shape"])), _milliseconds(best["ours"]), NAMES[best["peer"]]]
    cells += [_milliseconds(best["theirs"]), f"**{times(best['ratio'])}**"]
    return cells + [times(row["ratio"]) for row in rows if row["peer"] == eager]


def _print(heading, extra, rows):
    print(f"### {heading}\n")
    header = ["Case", "Input", "Ours, ms", "Fastest peer", "Its ms", "Speed-up", *extra]
    for cells in (header, ["---", "---", "--:", "---", *["--:"] * (2 + len(extra))], *rows):
        print("|", " | ".join(cells), "|")
    print()


def _saved(case):
    return times(next(row["ratio"] for row in case["ratios"] if row["unit"] == "MiB"))


def print_tables(cases):
    def found(label, *modes):
        return next(cases[label.format(mode)] for mode in modes if label.format(mode) in cases)

    rows = [_row(title, found(label, "deployed", "inference"), "plain") for label, title in BLOCKS.items()]
    _print("Blocks in inference", ["Over PyTorch"], rows)
    eager = {
        label: title
        for label, title in BLOCKS.items()
        if {label.format("deployed"), label.format("inference")} <= cases.keys()
    }
    _print("The same without `deploy`", [], [_row(title, found(label, "inference")) for label, title in eager.items()])
    training = {title: found(label, "training") for label, title in BLOCKS.items()}
    rows = [[*_row(title, case, "plain"), _saved(case)] for title, case in training.items()]
    _print("Blocks in training", ["Over PyTorch", "Memory for backward, less by"], rows)
    for heading, mode in (("Detectors in inference", "deployed"), ("Detectors in training", "training")):
        rows = [
            _row(f"`{name}`, {(key.removeprefix(label.format(mode)) or '-fp32').split('-')[1]}", case)
            for label, name in DETECTORS.items()
            for key, case in cases.items()
            if key.startswith(label.format(mode))
        ]
        _print(heading, [], rows)
    ways = filter(None, (re.match(r"(.*)-(?:small|large)-(\w+).*", name) for name in cases))
    _print("Each way in", [], [_row(f"`{WAYS.get(x[1], x[1])}`, {x[2]}", cases[x[0]]) for x in ways])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path, help="a file that `pytest benchmarks --results` wrote")
    print_tables(json.loads(parser.parse_args().results.read_text())["cases"])


if __name__ == "__main__":
    main()
