"""Copies NEU-DET, and adds drawn scratches to its training list: python add_sharp_scratches.py NEU-DET NEW-FOLDER

Every scratch in NEU-DET is soft and every seam of a mosaic is sharp, so from those alone a model learns that a sharp
line is no defect.
"""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np

SIDE, COUNT = 200, 120
MARGINS = np.array([6, 3])  # across a scratch and along it, as loose as NEU-DET's boxes
LABEL = (
    "<annotation><object><name>scratches</name><bndbox>"
    "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    "</bndbox></object></annotation>"
)


def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A bright line on plain steel, and its box as two corners."""
    y, x = np.mgrid[:SIDE, :SIDE]
    width, length = rng.uniform(2, 10), rng.uniform(50, SIDE)
    middle, top = rng.uniform(15, SIDE - 15), rng.uniform(0, SIDE - length)
    lean, softness, noise = rng.integers(2, size=3) * (rng.normal(0, 0.03), rng.uniform(0.3, 1), rng.uniform(0.5, 4))
    line = (abs(x - middle - lean * (y - SIDE / 2)) < width / 2) & (y >= top) & (y < top + length)
    left, upper, across, along = cv2.boundingRect(line.astype(np.uint8))
    box = np.add([(left, upper), (left + across, upper + along)], [-MARGINS, MARGINS]).clip(0, SIDE)
    values = rng.uniform(40, 150) + cv2.GaussianBlur(line * rng.uniform(35, 120), (7, 7), softness + 1e-3)
    pixels = (values + rng.normal(0, noise, values.shape)).clip(0, 255).astype(np.uint8)
    return (pixels.T, box[:, ::-1]) if rng.random() < 0.3 else (pixels, box)


def main(source: str, out: str) -> None:
    root, rng = Path(shutil.copytree(source, out, copy_function=shutil.copyfile)), np.random.default_rng(0)
    with (root / "ImageSets/Main/train.txt").open("a") as names:
        for index in range(COUNT):
            pixels, (start, end) = draw(rng)
            cv2.imwrite(str(root / f"IMAGES/drawn_{index}.png"), pixels)
            (root / f"ANNOTATIONS/drawn_{index}.xml").write_text(LABEL.format(*start + 1, *end))
            names.write(f"\ndrawn_{index}")


if __name__ == "__main__":
    main(*sys.argv[1:])
