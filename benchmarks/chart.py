"""Draws the benchmark page's chart from results files, with one panel for each machine.

    python -m benchmarks.chart build/benchmarks.json [MORE.json ...] --out docs/benchmarks.svg

Files from one machine are merged, and a case's last result counts.
"""

import argparse
import json
import math
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

# A heading, and the title of each case, by its name with the mode left open.
GROUPS = {
    "Blocks": {
        "deform_dw5-{}": "Deformable, depthwise 5×5",
        "deform_dw7-{}": "Deformable, depthwise 7×7",
        "deform_dense3-{}": "Deformable, dense 3×3",
        "dlka-{}": "DLKA",
        "stem-{}": "SobelStem",
        "lwga_conv-{}": "LWGA, conv",
        "lwga_pooled-{}": "LWGA, pooled",
        "lwga_full-{}": "LWGA, full",
        "repconv_64-{}": "RepConv, 64 channels",
        "repconv_16to8-{}": "RepConv, 16 to 8",
    },
    "Detectors, against stock YOLO11n": {f"{name}-{{}}": name for name in ("yolo11n", "efas-yolo-n", "yolo11n-llr")},
}
PEERS = {
    "plain": "PyTorch",
    "compiled": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "openvino_fp32": "OpenVINO",
    "ultralytics": "Ultralytics",
    "ultralytics_graph": "its CUDA graph",
}
# Each bar's name, its colour, its place in the row, and the modes that it may show, the first that was timed.
BARS = (("Inference", "#2f81f7", -0.21, ("deployed", "inference")), ("Training", "#e0762b", 0.21, ("training",)))
INK = "#787f88"  # as legible on a white page as on a black one
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],  # laid out for the wider, so that no label is cut
    "svg.fonttype": "none",
    "svg.hashsalt": "steelblocks",
    "text.color": INK,
    "text.parse_math": False,
}


def read_machines(paths):
    """For each machine, each case's speed-up over each peer."""
    machines = {}
    for path in paths:
        results = json.loads(path.read_text())
        name = results["device"] + ("" if results["backend"] == "auto" else f", {results['backend']} back end")
        for case, figures in results["cases"].items():
            ratios = {row["peer"]: row["ratio"] for row in figures["ratios"] if row["unit"] == "ms"}
            machines.setdefault(name, {}).setdefault(case, {}).update(ratios)
    return machines


def times(ratio):
    return f"{ratio:.{0 if ratio >= 10 else 2}f}×"


def draw_row(axes, y, label, cases):
    for _, colour, offset, modes in BARS:
        found = (cases.get(label.format(mode), {}) for mode in modes)
        ratios = next(filter(None, ({peer: x[peer] for peer in x if peer in PEERS} for x in found)), None)
        if ratios is None:
            end, text = 1, "not timed"
        else:
            peer = min(ratios, key=ratios.get)
            end, text = ratios[peer], f"{times(ratios[peer])} {PEERS[peer]}"
            axes.barh(y + offset, end - 1, 0.38, left=1, color=colour)
        axes.annotate(text, (max(end, 1), y + offset), (4, 0), textcoords="offset points", va="center_baseline", size=8)


def draw(machines):
    figure = Figure(figsize=(1.9 + 3.6 * len(machines), 6.4), layout="constrained")
    panels = figure.subplots(1, len(machines), sharex=True, sharey=True, squeeze=False)[0]
    titles = []
    for heading, rows in GROUPS.items():
        titles.append(heading)
        for label, title in rows.items():
            for axes, cases in zip(panels, machines.values(), strict=True):
                draw_row(axes, len(titles), label, cases)
            titles.append(title)
    panels[0].set_xscale("log")
    least, most = panels[0].dataLim.intervalx if any(axes.patches for axes in panels) else (1, 1)
    ticks = [10**power for power in range(math.floor(math.log10(most)) + 1)]
    for axes, name in zip(panels, machines, strict=True):
        axes.set_title(name, loc="left", size=10, weight="bold")
        axes.set(xlim=(min(least, 0.9), 20 * most), ylim=(len(titles) - 0.4, -0.5))  # with room for the labels
        axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
        axes.set_yticks(range(len(titles)), titles)
        axes.minorticks_off()
        axes.tick_params(length=0, labelcolor=INK)
        axes.grid(axis="x", color=INK, alpha=0.25, linewidth=0.6)
        axes.set_axisbelow(True)
        axes.spines[:].set_visible(False)
    for text in panels[0].get_yticklabels():
        text.set_weight("bold" if text.get_text() in GROUPS else "normal")
    keys = [Patch(color=colour, label=name) for name, colour, _, _ in BARS]
    title = "Speed-up over the fastest peer, which is named, on a logarithmic scale."
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False, title=title)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("results", type=Path, nargs="+", help="files that `pytest benchmarks --results` wrote")
    parser.add_argument("--out", type=Path, default=Path("docs/benchmarks.svg"), help="default: %(default)s")
    args = parser.parse_args()
    with matplotlib.rc_context(STYLE):
        draw(read_machines(args.results)).savefig(args.out, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    main()
