"""Pictures of results. Class names are drawn as they are, and never read as formulas."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from steelblocks.harness.files import write_atomically
from steelblocks.harness.metrics import CONFUSION_IOU, CONFUSION_SCORE, THRESHOLDS, Metrics
from steelblocks.harness.report.console import printable
from steelblocks.harness.report.fonts import fonts_for
from steelblocks.harness.training.loss import TERMS

MAX_NAMED = 20  # with more classes than this, curves have no legend and cells no numbers


def _save(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120, bbox_inches="tight")
    write_atomically(path, content.getvalue())


def _short(name: str) -> str:
    return printable(name if len(name) <= 40 else f"{name[:39]}…")


def plot_history(folder: Path, history: Sequence[Mapping[str, float]]) -> None:
    figure = Figure((14, 3.4), layout="constrained")
    panels = [(f"training loss: {term}", {f"{term}_loss": term}) for term in TERMS]
    panels.append(("validation", {"map50": "mAP50", "map50_95": "mAP50-95"}))
    for axes, (title, lines) in zip(figure.subplots(1, 4), panels, strict=True):
        for key, label in lines.items():
            rows = [row for row in history if key in row]
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], ".-", ms=3, label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    axes.set_ylim(bottom=0)
    axes.legend()
    _save(figure, folder / "losses.png")


def _curves(x: np.ndarray, curves: Sequence[np.ndarray], labels: Sequence[str], **titles: str) -> Figure:
    """A line for each class, and their mean, which has the last label."""
    figure = Figure((6, 4.8))
    axes: Axes = figure.subplots()
    lines = [axes.plot(x, curve, "-" if i < 10 else "--", lw=1.2)[0] for i, curve in enumerate(curves)]
    lines += axes.plot(x, np.mean(curves, 0), color="black", lw=2.5)
    first = 0 if len(curves) <= MAX_NAMED else -1
    legend = axes.legend(
        lines[first:], [""] * len(lines[first:]), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    for text, label in zip(legend.get_texts(), labels[first:], strict=True):
        text.set_text(label)  # set afterwards, because a legend hides labels that start with an underscore
    axes.set(xlim=(0, 1), ylim=(0, 1.02), **titles)
    axes.grid(alpha=0.3)
    return figure


def _confusion(matrix: np.ndarray, names: Sequence[str]) -> Figure:
    side = min(3.5 + 0.4 * len(matrix), 24)
    figure = Figure((side + 1, side))
    axes = figure.subplots()
    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the row", shrink=0.8)
    axes.set_xticks(range(len(matrix)), [*names, "(missed)"], rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(matrix)), [*names, "(false alarm)"])
    title = f"Boxes with score over {CONFUSION_SCORE}, matched at IoU {CONFUSION_IOU}"
    axes.set(xlabel="detected class", ylabel="true class", title=title)
    for row, column in np.argwhere(matrix) if len(names) <= MAX_NAMED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=colour)
    return figure


def plot_scores(folder: Path, metrics: Metrics, confusion: np.ndarray) -> None:
    summary, per_class = metrics.summary, metrics.summary["per_class"]
    style = {"text.parse_math": False, "text.usetex": False, "font.family": [f.name for f in fonts_for(per_class)]}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        _save(_confusion(confusion, [*map(_short, per_class)]), folder / "confusion.png")
        if not (curves := metrics.precision_by_recall):  # clean images alone
            return
        labels = [*(f"{_short(n)}  {per_class[n]['map50']:.3f}" for n in curves), f"mean  {summary['map50']:.3f}"]
        titles = {"xlabel": "recall", "ylabel": "precision", "title": "Precision and recall at IoU 0.5, with AP50"}
        _save(_curves(np.linspace(0, 1, 101), [*curves.values()], labels, **titles), folder / "precision_recall.png")
        title = f"F1 at IoU 0.5; the smoothed mean peaks at {summary['threshold']:.2f}"
        titles = {"xlabel": "score threshold", "ylabel": "F1", "title": title}
        labels = [*map(_short, curves), "mean"]
        _save(_curves(THRESHOLDS, [*metrics.f1_by_threshold.values()], labels, **titles), folder / "f1.png")
