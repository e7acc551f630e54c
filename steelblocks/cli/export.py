"""Write a checkpoint's detector as ONNX, or as a compact checkpoint, checked against the original.

FILE.onnx takes any batch size, and any height and width divisible by 32. Its metadata holds the class names and the
preprocessing. FILE.safetensors is a checkpoint with its filters in half precision, and no record of its training.
"""

import argparse
from pathlib import Path

from steelblocks import weights
from steelblocks.cli import _options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help=_options.WEIGHTS_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ends in .onnx or .safetensors")
    _options.add_nms_iou(parser)
    onnx = parser.add_argument_group("ONNX")
    onnx.add_argument("--opset", type=int, help="14 to 20; DeformConv is used from 19 (default: 18)")
    onnx.add_argument("--portable", action="store_true", help="never use DeformConv, which many runtimes lack")


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.compact import export_compact

    checkpoint, suffix = _options.checkpoint_of(args), args.out.suffix.lower()
    if args.out.exists() and args.out.samefile(weights.locate(args.weights)):
        raise ValueError(f"{args.out} is the checkpoint itself")
    if suffix == ".onnx":
        from steelblocks.harness.export import export_onnx

        name = "ONNX Runtime"
        errors = export_onnx(checkpoint, args.out, 18 if args.opset is None else args.opset, args.portable)
    elif suffix != ".safetensors":
        raise ValueError(f"the output's name must end in .onnx or .safetensors, got {args.out}")
    elif args.opset is not None or args.portable:
        raise ValueError("--opset and --portable are only for an output that ends in .onnx")
    else:
        name, errors = "Half precision", export_compact(checkpoint, args.out)
    print(f"Wrote {args.out}. {name} is within {errors.boxes:.2g} pixels and {errors.scores:.2g} in score of PyTorch.")
