"""What a call of `Predictor` costs, against its deployed model alone: python -m benchmarks.predictor [CROPS].

CROPS is a folder of 200×200 pictures with defects, such as NEU-DET's. Without it, scratches are drawn.
"""

import argparse
import functools
import time
from pathlib import Path

import cv2
import numpy as np
import torch

import steelblocks
from steelblocks.harness.data.images import read_image, stack, to_input
from steelblocks.harness.predict import list_images
from steelblocks.harness.predictor import Predictor

SIZES = {(200, 200): ((224, 224), 150), (1024, 4096): ((1152, 4608), 3)}  # the model's input, and the rounds
KINDS = {
    "grey": lambda x: x,
    "RGB": lambda x: cv2.merge([x] * 3),
    "grey, 12 bits": lambda x: x.astype(np.uint16) * 16,
    "RGB, 12 bits": lambda x: cv2.merge([x.astype(np.uint16) * 16] * 3),
    "BGR, reversed": lambda x: cv2.merge([x] * 3)[..., ::-1],
    "grey, transposed": np.asfortranarray,
}


def frame(folder):
    """4096×1024, and full of defects."""
    if folder:
        paths = list_images([folder])
        crops = [read_image(paths[index * len(paths) // 126]) for index in range(126)]
    else:
        crops = np.random.default_rng(0).normal(80, 2, (126, 200, 200)).astype(np.uint8)
        crops[:, 20:185, 118:123] = 170
    return np.block([[*crops[row * 21 : row * 21 + 21]] for row in range(6)])[:1024, :4096]


def best_times(calls, rounds):
    """The least of each, in turns. On one thread it is the processor's time, which other programs disturb less."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times = np.zeros((rounds + 1, len(calls)))
    for index in np.ndindex(times.shape):
        calls[index[1]]()  # so that each is timed with its own weights in the cache
        began = clock()
        calls[index[1]]()
        times[index] = clock() - began
    return times[1:].min(0)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path, nargs="?")
    parser.add_argument("--precision", nargs="+", default=["fp32", "bf16", "int8"])
    args = parser.parse_args()
    cv2.setNumThreads(torch.get_num_threads())  # or its idle workers would spin, and count as CPU time
    whole = frame(args.crops)
    print(f"| Picture | Precision | Model, ms | {' | '.join(KINDS)} |\n|---|---|{'--:|' * (1 + len(KINDS))}")
    for (height, width), (shape, rounds) in SIZES.items():
        images = to_input(stack([cv2.resize(whole[:height, :width], shape[::-1])]), 3, torch.device("cpu"))
        for precision in args.precision:
            predictor = Predictor(precision=precision, device="cpu", white_level=4095)
            checkpoint = predictor.checkpoint
            model = steelblocks.deploy(checkpoint.model, precision=precision, calibration=checkpoint.calibration())
            pictures = [make(whole[:height, :width].copy()) for make in KINDS.values()]
            calls = [functools.partial(model, images), *(functools.partial(predictor, x) for x in pictures)]
            alone, *others = best_times(calls, rounds)
            ratios = " | ".join(f"{other / alone:.2f}×" for other in others)
            print(f"| {width}×{height} | {precision} | {1000 * alone:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
