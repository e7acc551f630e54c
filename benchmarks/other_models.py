"""Times `deploy` on other people's models in fp32, beside their peers, and prints a Markdown table.

    python -m benchmarks.other_models                  # the tuned models, with OpenVINO where it is installed
    python -m benchmarks.other_models --sweep          # thirty that nothing was tuned on
    python -m benchmarks.other_models timm:dla34 --batch 4

It exits non-zero on a wrong result. A star marks a missed target.
"""

import argparse
import copy
import importlib.util
import statistics
import sys
import time
import warnings

import torch
from torch.utils._pytree import tree_leaves

from steelblocks import deploy, explain
from steelblocks.bench.measure import fastest, median_seconds
from steelblocks.bench.peers import onnx_file, openvino_step
from steelblocks.cli._memory import keep_freed_memory
from tests.plain.folding import fold_batch_norms
from tests.weights import as_if_trained

# The least speed-up over each peer.
TUNED = {
    "torchvision:resnet18": {"eager": 1.5, "OpenVINO": 1},
    "torchvision:resnet50": {"eager": 1.5, "OpenVINO": 1},
    "torchvision:mobilenet_v2": {"eager": 1.5, "OpenVINO": None},
    "torchvision:efficientnet_b0": {"eager": 1.5, "OpenVINO": None},
    "ultralytics:yolo11n.yaml": {"eager": 1.7},
    "ultralytics:yolo26n.yaml": {"eager": 1.7},
    "ultralytics:steel": {"eager": 1.7},
}
TORCHVISION = "alexnet vgg11_bn squeezenet1_1 densenet121 googlenet resnext50_32x4d regnet_y_800mf mnasnet1_0"
TORCHVISION += " shufflenet_v2_x1_0 mobilenet_v3_large convnext_tiny vit_b_32 swin_t lraspp_mobilenet_v3_large"
TIMM = "repvgg_a0 mobileone_s0 ghostnet_100 dla34 hrnet_w18_small cspdarknet53 tf_efficientnet_lite0 seresnet18"
TIMM += " res2net50_26w_4s inception_v3 deit_tiny_patch16_224 levit_128s mobilevit_xxs poolformer_s12 pvt_v2_b0"
TIMM += " mixer_s32_224"
SWEEP = [*(f"torchvision:{name}" for name in TORCHVISION.split()), *(f"timm:{name}" for name in TIMM.split())]
TOLERANCE = 1e-3


def build(spec):
    library, name = spec.split(":")
    if library == "timm":
        return importlib.import_module("timm").create_model(name)
    if library == "torchvision":
        options = {"weights_backbone": None} if name.startswith("lraspp") else {}
        return importlib.import_module("torchvision").models.get_model(name, **options)
    from ultralytics.nn.tasks import DetectionModel

    from steelblocks.integrations.ultralytics import EXAMPLE, register

    register()
    return DetectionModel(str(EXAMPLE) if name == "steel" else name, verbose=False)


def eager(model, x):
    """BatchNorm folded, by the model's own `fuse()` if it has one, and in the faster memory format."""
    folded = copy.deepcopy(model).fuse(verbose=False) if hasattr(model, "yaml") else fold_batch_norms(model, x)
    if not hasattr(model, "yaml") and error(folded(x), model(x)) > TOLERANCE:  # it mistook what a norm reads
        folded = model
    steps = []
    for layout in (torch.channels_last, torch.contiguous_format):
        twin, given = copy.deepcopy(folded).to(memory_format=layout), x.contiguous(memory_format=layout)
        try:
            twin(given)
        except RuntimeError:  # it calls `view`
            continue
        steps.append(torch.inference_mode()(lambda twin=twin, given=given: twin(given)))
    return steps[fastest(steps)]


def error(actual, expected):
    """The largest in any tensor, as a share of its largest value."""
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return max(((a - e).abs().max() / e.abs().max().clamp(min=1e-30)).item() for a, e in pairs)


def in_turns(steps, rounds=3, seconds=0.3):
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(0.1)  # the last engine's idle threads spin
            step()
            times[name].append(median_seconds(step, seconds))
    return {name: statistics.median(values) * 1e3 for name, values in times.items()}


@torch.no_grad()
def measure(spec, batch, size):
    torch.manual_seed(0)
    is_detector, targets = spec.startswith("ultralytics"), TUNED.get(spec, {"eager": 1})
    size = size or (640 if is_detector else 224)
    model, x = (
        as_if_trained(build(spec), torch.rand(2, 3, *[160 if is_detector else size] * 2)),
        torch.rand(batch, 3, size, size),
    )
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # a head that starts at zero would hide every fault
            weight.normal_(std=0.02)
    fast = deploy(copy.deepcopy(model).fuse(verbose=False) if is_detector else model)
    steps = {"deploy": torch.inference_mode()(lambda: fast(x)), "eager": eager(model, x)}
    for _ in range(4):
        steps["deploy"]()
    x.uniform_()
    actual, expected = steps["deploy"](), (copy.deepcopy(model).fuse(verbose=False) if is_detector else model)(x)
    wrong = error(*((result[1] for result in (actual, expected)) if is_detector else (actual, expected)))
    if "OpenVINO" in targets and importlib.util.find_spec("openvino"):
        steps["OpenVINO"] = openvino_step(onnx_file(model, [x]), [x])
    times = in_turns(steps)
    cells = [spec.split(":")[1], f"{times['deploy']:.2f}"]
    for peer in ("eager", "OpenVINO"):
        ratio = times.get(peer, 0) / times["deploy"]
        cells += [f"{times[peer]:.2f}", f"{ratio:.2f}×{'*' * (ratio < (targets[peer] or 0))}"] if ratio else ["", ""]
    print(
        "|", " | ".join([*cells, f"{wrong:.0e}", "yes" if "as written" not in explain(fast) else "no"]), "|", flush=True
    )
    return wrong <= TOLERANCE


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="each LIBRARY:NAME, from timm, torchvision or ultralytics")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--size", type=int, help="224 by default, and 640 for a detector")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    keep_freed_memory()
    print("| Model | `deploy`, ms | Eager, ms | Speed-up | OpenVINO, ms | Speed-up | Error | One plan |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    specs = options.models or (SWEEP if options.sweep else TUNED)
    return int(not all([measure(spec, options.batch, options.size) for spec in specs]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
