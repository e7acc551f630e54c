"""Tests why YOLOv11-LLR's blocks bring no gain, with short runs from scratch. Prints a Markdown table.

    python -m benchmarks.paired_runs NEU-DET runs/paired --results benchmarks/results/accuracy/paired.json

The runs of one seed and size see the same pictures, and start from the same weights in every layer that they share.
Run it again to resume.
"""

import argparse
import json
import statistics
from pathlib import Path

import torch
from scipy import stats

import steelblocks
from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.images import read_image, to_input
from steelblocks.nn.block import start_at

RECIPE = {"epochs": 15, "optimizer": "muon", "learning_rate": 0.002, "step_images": 32, "warmup_epochs": 1}
RECIPE |= {"mosaic_off_epochs": 3, "validate_every": 5, "precision": "bf16", "device": "cpu", "workers": 0}
BASELINE, IDENTITY = "plain", "identity"
ARMS = {BASELINE: "yolo11n", "llr": "yolo11n-llr", IDENTITY: "yolo11n-llr"}  # the last starts each LWGA as the identity
SCORES = "map50", "map50_95"


def fresh_model(arm, seed):
    torch.manual_seed(seed)
    plain, model = steelblocks.create_model("yolo11n", 6), steelblocks.create_model(ARMS[arm], 6)
    model.load_state_dict(plain.state_dict(), strict=False)
    for block in model.modules():
        if arm == IDENTITY and isinstance(block, steelblocks.LWGA):
            start_at(block.mix.out_norm, weight=0)
    return model


@torch.no_grad()
def share_on_map(model, images):
    """Of the taps of DLKA's second stage, with the offsets that it has learnt. The rest read padding."""
    shares = []

    def note(layer, inputs):
        x, offset = inputs
        mean = torch.ones(1, 1, *layer.kernel_size) / (offset.shape[1] / 2)
        ones = torch.ones_like(x[:, :1])
        shares.append(steelblocks.deform_conv2d(ones, offset, mean, padding=layer.padding, dilation=layer.dilation))

    for block in model.modules():
        if isinstance(block, steelblocks.DLKA):
            block.far.deform.register_forward_pre_hook(note)
    model.eval()(images)
    return shares[0].mean().item() if shares else None


def run(data, out, size, arm, seed):
    folder, model = out / f"{size}.{arm}.{seed}", fresh_model(arm, seed)
    if not (folder / "metrics.json").exists():
        resume = (folder / "last.safetensors").exists()
        steelblocks.train(model, data, folder, image_size=size, seed=seed, resume=resume, **RECIPE)
    last = json.loads((folder / "metrics.json").read_text())["last"]
    crops = torch.stack([torch.from_numpy(read_image(x.path)) for x in read_dataset(data).split("val")[::10]])
    images = torch.nn.functional.interpolate(to_input(crops[..., None], 3, torch.device("cpu")), size, mode="bilinear")
    trained = steelblocks.load(folder / "last.safetensors", model=fresh_model(arm, seed))
    figures = {key: last[key] for key in SCORES} | {"on_map": share_on_map(trained, images)}
    return {"size": size, "arm": arm, "seed": seed} | figures


def print_table(runs):
    print("| Pixels | Arm | Seeds | mAP50 | Difference | p | mAP50-95 | Difference | p | Taps on the map |")
    print("|--:|---|" + "--:|" * 8)
    plain = {(x["size"], x["seed"]): x for x in runs if x["arm"] == BASELINE}
    for size, arm in dict.fromkeys((x["size"], x["arm"]) for x in runs):
        group, cells = [x for x in runs if (x["size"], x["arm"]) == (size, arm)], []
        for key in SCORES:
            gains = [x[key] - plain[size, x["seed"]][key] for x in group if (size, x["seed"]) in plain]
            cells.append(f"{statistics.fmean(x[key] for x in group):.3f}")
            cells.append(f"{statistics.fmean(gains):+.3f}" if any(gains) else "")
            cells.append(f"{stats.ttest_1samp(gains, 0).pvalue:.2f}" if len(set(gains)) > 1 else "")
        on_map = f"{statistics.fmean(x['on_map'] for x in group):.0%}" if group[0]["on_map"] else ""
        print(f"| {size} | `{arm}` | {len(group)} |", " | ".join([*cells, on_map]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="NEU-DET")
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("--sizes", type=int, nargs="+", default=[224, 384])
    parser.add_argument("--arms", choices=ARMS, nargs="+", default=list(ARMS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, help="the JSON file to add the runs to")
    args = parser.parse_args()
    runs = json.loads(args.results.read_text()) if args.results and args.results.exists() else []
    runs += [run(args.data, args.out, x, arm, seed) for x in args.sizes for arm in args.arms for seed in args.seeds]
    runs = list({(x["size"], x["arm"], x["seed"]): x for x in runs}.values())
    print_table(runs)
    if args.results:
        args.results.write_text(json.dumps(runs, indent=1) + "\n")


if __name__ == "__main__":
    main()
