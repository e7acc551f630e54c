"""Options that several commands share."""

import argparse
from pathlib import Path

from steelblocks import weights

WEIGHTS_HELP = f"a checkpoint, or {weights.NAME} for the one that comes with steelblocks"


def add_data(parser: argparse.ArgumentParser) -> None:
    help = "a folder of images with VOC, YOLO or COCO labels; or its YAML or JSON file"
    parser.add_argument("data", type=Path, metavar="DATA", help=help)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
