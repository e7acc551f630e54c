"""Small generated data sets, in each format."""

import json

import numpy as np
from PIL import Image

from steelblocks.harness.data import read_dataset

CLASSES = ["pit", "scratch"]
WIDTH, HEIGHT = 80, 64


def picture(seed):
    """Dark noise with a bright mark or two. Gives the pixels, and (class, x1, y1, x2, y2) for each mark."""
    rng = np.random.default_rng(seed)
    pixels, boxes = rng.integers(20, 60, (HEIGHT, WIDTH), np.uint8), []
    for place in range(1 + (seed % 3 == 2)):
        label = (seed + place) % 2
        x, y = 40 * place + int(rng.integers(2, 10)), int(rng.integers(2, 20))
        width, height = (10, 40) if label else (26, 24)
        pixels[y : y + height, x : x + width] = 240 if label else 150
        boxes.append((CLASSES[label], x, y, x + width, y + height))
    return pixels, boxes


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def voc_text(boxes, size=(WIDTH, HEIGHT), head=""):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0"?>\n<annotation>{head}{sides}\n{objects}</annotation>\n'


def yolo_text(boxes):
    return "".join(
        f"{CLASSES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, x1, y1, x2, y2 in boxes
    )


def coco_content(boxes_by_file):
    annotations = [
        {"image_id": index, "category_id": 3 + 7 * CLASSES.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, boxes in enumerate(boxes_by_file.values())
        for name, x1, y1, x2, y2 in boxes
    ]
    return {
        "images": [{"id": i, "file_name": f, "width": WIDTH, "height": HEIGHT} for i, f in enumerate(boxes_by_file)],
        "annotations": annotations,
        "categories": [{"id": 10, "name": "scratch"}, {"id": 3, "name": "pit"}],
    }


def write_set(root, format="VOC", train=6, val=2):
    """Image i is `picture(i)`, in the file i.png."""
    for split, seeds in (("train", range(train)), ("val", range(train, train + val))):
        labels = {}
        for seed in seeds:
            pixels, labels[f"{seed}.png"] = picture(seed)
            put(root / "images" / ("" if format == "VOC" else split) / f"{seed}.png", pixels)
            if format == "VOC":
                put(root / "xml" / f"{seed}.xml", voc_text(labels[f"{seed}.png"]))
            elif format == "YOLO":
                put(root / "labels" / split / f"{seed}.txt", yolo_text(labels[f"{seed}.png"]))
        if format == "VOC" and val:
            put(root / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{seed}\n" for seed in seeds))
        elif format == "COCO":
            put(root / "annotations" / f"instances_{split}2017.json", json.dumps(coco_content(labels), indent=1))
    if format == "YOLO":
        put(root / "data.yaml", "train: images/train\nval: images/val\nnames:\n  0: pit\n  1: scratch\n")
    return root


def boxes_of(dataset, sample):
    edges = sample.boxes.astype(float).round(3).tolist()
    return [(dataset.classes[label], *box) for label, box in zip(sample.labels, edges, strict=True)]


def contents(source):
    """{split: {stem: boxes}}, and the problems."""
    dataset = read_dataset(source)
    splits = {name: {s.path.stem: boxes_of(dataset, s) for s in found} for name, found in dataset.splits.items()}
    return splits, [str(problem) for problem in dataset.problems]


def expected(train=6, val=2):
    parts = {"train": range(train), "val": range(train, train + val), "test": []}
    return {split: {str(seed): picture(seed)[1] for seed in seeds} for split, seeds in parts.items()}
