"""What people read: tables on standard output; progress and warnings on standard error. No text is read as markup."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from steelblocks.harness.data import Problem
from steelblocks.harness.report.text import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)


def progress_bar(shown: bool = True) -> Progress:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    console.quiet = hidden = not (shown and console.is_terminal)  # older releases end a disabled bar with a blank line
    return Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=hidden)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        cells = ("-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _with_interval(scores: dict[str, Any], key: str, digits: int) -> str | None:
    if scores[key] is None:
        return None
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(scores[key], *scores[f"{key}_interval"], n=digits)


def print_scores(summary: dict[str, Any]) -> None:
    rows = [*summary["per_class"].items()]
    rows.append(("all", summary | {"boxes": sum(scores["boxes"] for _, scores in rows)}))
    titles = {"boxes": "boxes", "precision": "precision", "recall": "recall", "map50": "mAP50", "map50_95": "mAP50-95"}
    print_table(("class", *titles.values()), [(name, *map(scores.get, titles)) for name, scores in rows])
    print(f"precision and recall are at the score {summary['threshold']:.3f}, where F1 peaks\n")
    rates = {"defect_recall": ("defects found", 2), "frame_recall": ("defective frames flagged", 2)}
    if summary["clean_images"]:
        rates["false_alarms_per_1000_clean"] = "of 1,000 clean frames", 0
    table = [
        (name, row.get("conf"), row["false_alarms"], *(_with_interval(row, key, n) for key, (_, n) in rates.items()))
        for name, row in rows
    ]
    print_table(("class", "threshold", "false boxes", *(title for title, _ in rates.values())), table)
    clean = f"{summary['clean_images']} of the {summary['images']} images are clean"
    print(f"these are at each class's threshold, with 95% intervals; {clean}")


def print_wrong(images: Sequence[dict[str, Any]], most: int = 10) -> None:
    print(f"\nimages with a miss or a false box: {len(images)}{'; --json lists them all' * (len(images) > most)}")
    if images:
        print_table(("image", "fault", "missed", "false boxes"), [[*image.values()] for image in images[:most]], 2)


def warn_of(problems: Iterable[Problem]) -> None:
    """The first few of each kind."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[problem.kind].append(problem)
    for kind, found in kinds.items():
        for problem in found[:3]:
            say(f"warning: {problem}")
        if len(found) > 3:
            say(f"warning: {len(found) - 3} more of the kind '{kind}'; `steelblocks check` lists them all")
