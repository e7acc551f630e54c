"""Compare finished runs: the mean and spread over seeds, and the paired t-test between models."""

import argparse
import json
from pathlib import Path
from typing import Any

from steelblocks.cli import _options

_TITLES = {"map50": "mAP50", "map50_95": "mAP50-95"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="folders that `train` wrote")
    help = "(default: last, because the best was chosen on the images that it is scored on)"
    parser.add_argument("--checkpoint", choices=("last", "best"), default="last", help=help)
    _options.add_json(parser)


def _with_spread(score: dict[str, Any]) -> str:
    return f"{score['mean']:.3f}" + ("" if score["std"] is None else f" ± {score['std']:.3f}")


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.report.compare import compare_runs
    from steelblocks.harness.report.console import print_table

    report = compare_runs(args.runs, args.checkpoint)
    if args.json:
        print(json.dumps(report))
        return
    print(f"Validation scores of the {args.checkpoint} epoch: mean ± sample standard deviation")
    rows = [(row["model"], len(row["seeds"]), *(_with_spread(row[key]) for key in _TITLES)) for row in report["models"]]
    print_table(("model", "seeds", *_TITLES.values()), rows)
    if report["tests"]:
        print("\nTwo-sided paired t-test, on the seeds that both have; it needs two or more")
        rows = [
            (test["model"], test["baseline"], title, len(test["seeds"]), *test[key].values())
            for test in report["tests"]
            for key, title in _TITLES.items()
        ]
        print_table(("model", "against", "score", "pairs", "difference", "t", "p"), rows, text_columns=3)
