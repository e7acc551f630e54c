"""Prints parameters, GFLOPs and deployed latency for each ablation of the two papers, as a Markdown table.

    python -m benchmarks.ablations

Each model is checked against the reference first. Then all take turns, so that the machine's drift falls on each alike.
"""

import copy
import statistics
import sys

import torch
from torch import nn

from benchmarks.detectors import DEVICE, ON_GPU, checked_inference, deployed, detector
from steelblocks import DeformConv2d
from steelblocks.bench import machine
from steelblocks.bench.check import WrongResultError
from steelblocks.bench.measure import median_seconds
from steelblocks.cli._memory import keep_freed_memory
from steelblocks.nn.lwga import StripGate
from steelblocks.nn.repconv import merge_repconvs
from steelblocks.nn.stem import EdgeBranch

SHAPE = (1, 3, 640, 640)
TURNS, SECONDS_PER_TURN = 5, 0.02 if ON_GPU else 0.06

BASELINE, LLR, EFAS = "yolo11n", "yolo11n-llr", "efas-yolo-n"
ABLATIONS = {
    "YOLO11n": (BASELINE, {}),
    "+ DLKA": (BASELINE, {"dlka": True}),
    "+ LWGA": (BASELINE, {"lwga": True}),
    "+ RepConv": (BASELINE, {"repconv": True}),
    "+ DLKA + LWGA": (LLR, {"repconv": False}),
    "+ LWGA + RepConv": (LLR, {"dlka": False}),
    "+ DLKA + RepConv": (LLR, {"lwga": False}),
    "**YOLOv11-LLR**: all three": (LLR, {}),
    "+ stem": (BASELINE, {"stem": True}),
    "+ adaptation": (BASELINE, {"adaptation": True}),
    "+ SDEP": (BASELINE, {"sdep": True}),
    "+ stem + adaptation": (EFAS, {"sdep": False}),
    "+ stem + SDEP": (EFAS, {"adaptation": False}),
    "+ adaptation + SDEP": (EFAS, {"stem": False}),
    "**EFAS-YOLO**: all three": (EFAS, {}),
    "EFAS, 3×3 kernels in layer 2": (EFAS, {"adaptation_kernel_size": 3}),
    "EFAS, 7×7 kernels in layer 2": (EFAS, {"adaptation_kernel_size": 7}),
    "EFAS, layer 8 kept": (EFAS, {"adaptation_keep_layer_8": True}),
    "EFAS, texture branch only": (EFAS, {"stem_fusion": "texture", "stem_eca": False}),
    "EFAS, Sobel branch only": (EFAS, {"stem_fusion": "edges", "stem_eca": False}),
    "EFAS, branches added": (EFAS, {"stem_fusion": "add", "stem_eca": False}),
    "EFAS, no ECA": (EFAS, {"stem_eca": False}),
    "EFAS, Laplacian edges": (EFAS, {"stem_edges": "laplacian"}),
    "EFAS, Canny edges": (EFAS, {"stem_edges": "canny"}),
    "EFAS, learnable edges": (EFAS, {"stem_edges": "learnable"}),
    "EFAS, SDEP in place of the plain route": (EFAS, {"sdep_mode": "replace"}),
}


def gflops(model):
    """Twice the multiply-adds of the learnable convolutions, with RepConv merged, as the papers' profiler counts them.

    Attention's products, deformable sampling and fixed filters are left out.
    """
    model, products = copy.deepcopy(model), []
    merge_repconvs(model)

    def count(weights, output):
        """Each weight is used once for each position of the output."""
        if weights is not None and weights.requires_grad:
            products.append(weights.numel() * output[0, 0].numel())

    for module in model.modules():  # a hook also makes its parent call the module
        if isinstance(module, nn.Conv1d | nn.Conv2d | DeformConv2d):
            module.register_forward_hook(lambda conv, _, output: count(conv.weight, output))
        elif isinstance(module, EdgeBranch):
            module.register_forward_hook(lambda branch, _, output: count(branch.kernels, output))
        elif isinstance(module, StripGate):
            module.register_forward_hook(lambda gate, _, output: count(gate.weight, output[..., ::3, ::3]))
    with torch.no_grad():
        model(torch.zeros(SHAPE))
    return 2 * sum(products) / 1e9


def main():
    torch.backends.cudnn.benchmark = True
    keep_freed_memory()
    models = {title: detector(name, **switches) for title, (name, switches) in ABLATIONS.items()}
    steps = {}
    for title, model in models.items():
        try:
            steps[title], _ = checked_inference(model, deployed, SHAPE)
        except WrongResultError as error:
            print(f"{title}: {error}", file=sys.stderr)
    turns = [{title: median_seconds(step, SECONDS_PER_TURN) for title, step in steps.items()} for _ in range(TURNS)]
    precision, digits = ("fp16", 2) if ON_GPU else ("fp32", 1)
    print(f"Deployed, at {'×'.join(map(str, SHAPE))} in {precision}, on {machine.describe(DEVICE)}.\n")
    print("| Model | Parameters | GFLOPs | Latency, ms |\n|---|--:|--:|--:|")
    for title, model in models.items():
        latency = f"{1e3 * statistics.median(turn[title] for turn in turns):.{digits}f}" if title in steps else "wrong"
        print(f"| {title} | {sum(p.numel() for p in model.parameters()):,} | {gflops(model):.2f} | {latency} |")
    return 0 if len(steps) == len(models) else 1


if __name__ == "__main__":
    sys.exit(main())
