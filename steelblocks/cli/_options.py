"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from steelblocks import weights

if TYPE_CHECKING:
    from steelblocks.harness.checkpoint import Checkpoint

WEIGHTS_HELP = f"a checkpoint, or {weights.NAME} for the one that comes with steelblocks"


def add_data(parser: argparse.ArgumentParser) -> None:
    help = "a folder of images with VOC, YOLO or COCO labels; or its YAML or JSON file"
    parser.add_argument("data", type=Path, metavar="DATA", help=help)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_nms_iou(parser: argparse.ArgumentParser) -> None:
    def share(text: str) -> float:
        if not 0 <= (value := float(text)) <= 1:
            raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {text}")
        return value

    help = "the overlap at which a box suppresses a weaker one of its class (default: the checkpoint's)"
    parser.add_argument("--nms-iou", type=share, metavar="X", help=help)


def checkpoint_of(args: argparse.Namespace) -> "Checkpoint":
    """The one that --weights names, with any --nms-iou in place of its own."""
    from steelblocks.harness.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(args.weights)
    if args.nms_iou is not None:
        checkpoint.nms_iou = args.nms_iou
    return checkpoint


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
