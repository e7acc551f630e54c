"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from steelblocks import weights
from steelblocks.harness.scaling import MAX_SCALE, MIN_SCALE

if TYPE_CHECKING:
    from steelblocks.harness.checkpoint import Checkpoint

WEIGHTS_HELP = f"a checkpoint, or one that comes with steelblocks: {', '.join(weights.FILES)}"


def add_data(parser: argparse.ArgumentParser) -> None:
    help = "a folder of images with VOC, YOLO, COCO, CVAT, LabelMe or Label Studio labels; or its YAML, JSON or XML"
    parser.add_argument("data", type=Path, metavar="DATA", help=help)


def add_unlabelled(parser: argparse.ArgumentParser) -> None:
    help = "leave out an image that has no label file, or take it as clean steel (default: skip)"
    parser.add_argument("--unlabelled", choices=("skip", "clean"), help=help)


def add_white_level(parser: argparse.ArgumentParser) -> None:
    def level(text: str) -> int:
        if not 255 < (value := int(text)) <= 65535:
            raise argparse.ArgumentTypeError(f"must be from 256 to 65535, such as 4095 for 12 bits; got {text}")
        return value

    help = "the sensor's largest value in 16-bit images: 4095 for 12 bits (default: the checkpoint's, or the images')"
    parser.add_argument("--white-level", type=level, metavar="N", help=help)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_precision(parser: argparse.ArgumentParser) -> None:
    help = "what the CPU multiplies in; bf16 and int8 are faster, and less exact (default: fp32, or fp16 on a GPU)"
    parser.add_argument("--precision", choices=("fp32", "bf16", "int8"), default="fp32", help=help)


def device_of(args: argparse.Namespace) -> torch.device:
    """The one that --device names, if it has the --precision."""
    from steelblocks.harness.training.processes import choose_device

    device = choose_device(args.device)
    if device.type != "cpu" and args.precision != "fp32":
        raise ValueError(f"--precision {args.precision} is for the CPU, as a GPU computes in fp16; add --device cpu")
    return device


def share(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {text}")
    return value


def add_conf(add_argument: Callable[..., object]) -> None:
    """Takes a parser's `add_argument`, or a group's."""
    help = "the score to pass, for every class (default: the checkpoint's thresholds, or 0.25 if it has none)"
    add_argument("--conf", type=float, metavar="C", help=help)


def add_scale(parser: argparse.ArgumentParser) -> None:
    def scale(text: str) -> float | str:
        if text != "fit" and not MIN_SCALE <= float(text) <= MAX_SCALE:
            raise argparse.ArgumentTypeError(f"must be from {MIN_SCALE} to {MAX_SCALE}, or fit; got {text}")
        return text if text == "fit" else float(text)

    help = "model pixels for each pixel of a picture, or `fit` to fit each into the square (default: as in training)"
    parser.add_argument("--scale", type=scale, metavar="S", help=help)


def add_nms_iou(parser: argparse.ArgumentParser) -> None:
    help = "the overlap at which a box suppresses a weaker one of its class (default: the checkpoint's)"
    parser.add_argument("--nms-iou", type=share, metavar="X", help=help)


def checkpoint_of(args: argparse.Namespace) -> "Checkpoint":
    """The one that --weights names, with any --nms-iou and --white-level in place of its own."""
    from steelblocks.harness.checkpoint import read_checkpoint

    if (conf := getattr(args, "conf", None)) is not None and not 0 <= conf <= 1:
        raise ValueError(f"--conf must be from 0 to 1, got {conf}")
    checkpoint = read_checkpoint(args.weights)
    if args.nms_iou is not None:
        checkpoint.nms_iou = args.nms_iou
    checkpoint.pixel_max = getattr(args, "white_level", None) or checkpoint.pixel_max
    return checkpoint


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
