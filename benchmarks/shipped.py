"""Prints the model card's tables, in Markdown, and writes their figures as JSON.

    python -m benchmarks.shipped NEU-DET [CHECKPOINT...] --results benchmarks/results/accuracy/shipped.json

The clean crops and the changes to the pictures share no code with training's, so that they can show what it missed.
It needs OpenVINO.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from steelblocks import cli, weights
from steelblocks.bench.peers import onnxruntime_step, openvino_step
from steelblocks.harness.checkpoint import read_checkpoint
from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.images import read_image
from steelblocks.harness.metrics import measure
from steelblocks.harness.predictor import Predictor

SIDE, CLEAN_CROPS, LAYOUTS = 200, 250, 5
CLEAN_KINDS = ("Sensor noise", "A gradient", "Columns", "The strip's dark edge")
CHANGES = {
    "Exposure × 0.5": lambda x, rng: x * 0.5,
    "Exposure × 1.5": lambda x, rng: x * 1.5,
    "Gamma 0.6": lambda x, rng: 255 * (x / 255) ** 0.6,
    "Gamma 1.6": lambda x, rng: 255 * (x / 255) ** 1.6,
    "Light that falls by half across the crop": lambda x, rng: x * np.linspace(1.2, 0.6, SIDE),
    "Defocus, σ 1 pixel": lambda x, rng: cv2.GaussianBlur(x, (0, 0), 1),
    "Defocus, σ 2 pixels": lambda x, rng: cv2.GaussianBlur(x, (0, 0), 2),
    "Motion, 7 pixels": lambda x, rng: cv2.blur(x, (1, 7)),
    "Noise, σ 8 of 255": lambda x, rng: x + rng.normal(0, 8, x.shape),
}


class Exported(torch.nn.Module):
    """An ONNX file in another runtime, for `Predictor` to feed."""

    def __init__(self, file, make_step, size):
        super().__init__()
        fed = torch.zeros(1, 3, size, size)  # in a closure, which the copy that `deploy` makes still shares
        step = make_step(file, [fed])

        def run(image):
            fed.numpy()[:] = image.numpy()
            return step()[0].clone()

        self.run = run

    def forward(self, images):
        return torch.cat([self.run(image) for image in images])


def in_other_runtimes(name, checkpoint):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "int8.onnx")
        if cli.main(["export", "--weights", name, "--precision", "int8", "--fixed-size", "--out", str(out)]):
            raise SystemExit(1)
        file = out.read_bytes()
    for runtime, make_step in (("ONNX Runtime", onnxruntime_step), ("OpenVINO", openvino_step)):
        model = Exported(file, make_step, checkpoint.image_size).eval()
        yield runtime, Predictor(replace(checkpoint, model=model, module=runtime), scoring=True, device="cpu")


def as_bytes(values):
    return values.round().clip(0, 255).astype(np.uint8)


def clean_crop(kind, rng):
    """Every other one has been through JPEG."""
    y, x = np.mgrid[:SIDE, :SIDE] / SIDE - 0.5
    values, angle = np.full((SIDE, SIDE), rng.uniform(40, 210)), rng.uniform(0, 2 * np.pi)
    if kind == "A gradient":
        values += rng.uniform(20, 120) * (x * np.cos(angle) + y * np.sin(angle))
    elif kind == "Columns":
        values += rng.normal(0, rng.uniform(1, 6), SIDE) + rng.uniform(0, 6) * np.sign(np.sin(x * rng.uniform(20, 300)))
    elif kind == "The strip's dark edge":
        values[:, : rng.integers(8, 90)] = rng.uniform(0, 25)
        values = cv2.GaussianBlur(values[:, :: rng.choice([-1, 1])], (0, 0), rng.uniform(0.3, 4))
    crop = as_bytes(values + rng.normal(0, rng.uniform(1, 15 if kind == "Sensor noise" else 6), values.shape))
    return (
        crop if rng.random() < 0.5 else cv2.imdecode(cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 80])[1], 0)
    )


def stitched(crops, images, rng):
    """Frames of 4096×1024 that hold the crops in a random order, and their samples."""
    frames, samples = [], []
    for part in np.split(rng.permutation(len(crops)), range(100, len(crops), 100)):
        frame, boxes = np.full((1024, 4096), 114, np.uint8), []
        for place, index in enumerate(part):
            x, y = SIDE * (place % 20), SIDE * (place // 20)
            frame[y : y + SIDE, x : x + SIDE] = images[index]
            boxes.append(crops[index].boxes + np.array([x, y, x, y]))
        labels = np.concatenate([crops[index].labels for index in part])
        frames.append(frame)
        samples.append(replace(crops[0], width=4096, height=1024, boxes=np.concatenate(boxes), labels=labels))
    return frames, samples


def figures(name, crops):
    """For each table, each row's figures."""
    checkpoint, images, rng = read_checkpoint(name), [read_image(x.path) for x in crops], np.random.default_rng(0)
    scorers = {
        title: Predictor(checkpoint, scoring=True, device="cpu", precision=title.lower())
        for title in ("fp32", "bf16", "INT8")
    }
    scorers |= {f"INT8, in {runtime}": scorer for runtime, scorer in in_other_runtimes(name, checkpoint)}

    def summary(pictures, samples=crops, precision="fp32"):
        return measure(samples, scorers[precision](pictures), checkpoint.classes, checkpoint.thresholds_or()).summary

    def pair(row):
        return {"mAP50": row["map50"], "mAP50-95": row["map50_95"]}

    plain, predictor = summary(images), Predictor(checkpoint, device="cpu")
    frames = [pair(summary(*stitched(crops, images, rng))) for _ in range(LAYOUTS)]
    conditions = {"Stitched into frames": {key: np.mean([x[key] for x in frames]) for key in frames[0]}}
    for title, change in CHANGES.items():
        conditions[title] = pair(summary([as_bytes(change(image.astype(np.float64), rng)) for image in images]))
    rows = plain["per_class"]
    clean = {kind: predictor([clean_crop(kind, rng) for _ in range(CLEAN_CROPS)]) for kind in CLEAN_KINDS}
    return {
        "Class": {key: pair(row) for key, row in (rows | {"all": plain}).items()},
        "At the thresholds": {
            key: {"Threshold": row["conf"], "Found": row["defect_recall"], "False": row["false_alarms"]}
            for key, row in rows.items()
        },
        "Change": conditions,
        "Precision": {x: pair(summary(images, precision=x)) for x in scorers if x != "fp32"},
        "Clean crops": {kind: {"Alarms": sum(len(x.scores) > 0 for x in found)} for kind, found in clean.items()},
    }


def print_tables(results):
    for title, rows in next(iter(results.values())).items():
        columns = [(name, key) for name in results for key in next(iter(rows.values()))]
        print(f"| {title} |", " | ".join(f"`{name}`<br>{key}" for name, key in columns), "|")
        print("|---|" + "--:|" * len(columns))
        for row in rows:
            values = [results[name][title][row][key] for name, key in columns]
            print(f"| {row} |", " | ".join(str(x) if isinstance(x, int) else f"{x:.3f}" for x in values), "|")
        print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="NEU-DET, with the split that the checkpoints were trained on")
    parser.add_argument("checkpoints", nargs="*", default=list(weights.FILES), help="default: the shipped ones")
    parser.add_argument("--results", type=Path, help="the JSON file to write")
    args = parser.parse_args()
    crops = read_dataset(args.data).split("val")
    results = {name: figures(name, crops) for name in args.checkpoints}
    print_tables(results)
    if args.results:
        args.results.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
