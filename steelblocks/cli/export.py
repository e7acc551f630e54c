"""Write a checkpoint's detector as ONNX, checked against PyTorch.

The graph takes any batch size, and any height and width divisible by 32. Its metadata holds the class names and the
preprocessing.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help="a checkpoint")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.onnx")
    parser.add_argument("--opset", type=int, default=18, help="14 to 20; DeformConv is used from 19 (default: 18)")
    parser.add_argument("--portable", action="store_true", help="never use DeformConv, which many runtimes lack")


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.checkpoint import read_checkpoint
    from steelblocks.harness.export import export_onnx

    checkpoint = read_checkpoint(args.weights)
    if args.out.exists() and args.out.samefile(args.weights):
        raise ValueError(f"{args.out} is the checkpoint itself")
    boxes, scores = export_onnx(checkpoint, args.out, args.opset, args.portable)
    print(f"Wrote {args.out}. ONNX Runtime is within {boxes:.1g} pixels and {scores:.1g} in score of PyTorch.")
