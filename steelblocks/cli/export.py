"""Write a checkpoint's detector as ONNX, or as a compact checkpoint, checked against the original.

FILE.onnx takes any batch size, and any height and width divisible by 32. Its metadata holds the class names and the
preprocessing. FILE.safetensors is a checkpoint with its filters in half precision, and no history of its run.
"""

import argparse
from pathlib import Path

from steelblocks import weights
from steelblocks.cli import _options
from steelblocks.harness.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help=_options.WEIGHTS_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ends in .onnx or .safetensors")
    _options.add_nms_iou(parser)
    _options.add_white_level(parser)
    help = "measure the ranges that INT8 needs on that data set's training images (default: keep the checkpoint's)"
    parser.add_argument("--calibrate", type=Path, metavar="DATA", help=help)
    onnx = parser.add_argument_group("ONNX")
    help = "int8 writes a quantised graph, in QDQ form (default: fp32)"
    onnx.add_argument("--precision", choices=("fp32", "int8"), default="fp32", help=help)
    onnx.add_argument(
        "--opset", type=int, help="14 to 20; DeformConv is used from 19 (default: 18, or 15 with --fixed-size)"
    )
    onnx.add_argument("--portable", action="store_true", help="never use DeformConv, which many runtimes lack")
    onnx.add_argument("--fixed-size", action="store_true", help="for OpenCV 4: one image, of the checkpoint's size")


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.export.compact import export_compact

    checkpoint, suffix = _options.checkpoint_of(args), args.out.suffix.lower()
    if args.out.exists() and args.out.samefile(weights.locate(args.weights)):
        raise ValueError(f"{args.out} is the checkpoint itself")
    if suffix not in (".onnx", ".safetensors"):
        raise ValueError(f"the output's name must end in .onnx or .safetensors, got {args.out}")
    if suffix != ".onnx" and (args.opset is not None or args.portable or args.fixed_size or args.precision != "fp32"):
        raise ValueError("--precision, --opset, --portable and --fixed-size are only for an output that ends in .onnx")
    if args.calibrate:
        from steelblocks.harness.calibrate import calibrated
        from steelblocks.harness.data import read_dataset

        checkpoint = calibrated(checkpoint, read_dataset(args.calibrate))
    if suffix == ".onnx":
        from steelblocks.harness.export.onnx_file import export_onnx

        usual = 15 if args.fixed_size else 18  # OpenCV 4 has no GridSample, which 16 brings
        name, opset = "ONNX Runtime", usual if args.opset is None else args.opset
        name += ", on average," if args.precision == "int8" else ""
        errors = export_onnx(checkpoint, args.out, opset, args.portable, args.fixed_size, args.precision)
    else:
        if not checkpoint.trained_on and args.weights.with_name("split.json").is_file():
            from steelblocks.harness.data.seen import trained_on

            checkpoint.trained_on = trained_on(frozenset(), args.weights)  # the copy leaves that folder behind
        name, errors = "Half precision", export_compact(checkpoint, args.out)
    within = f"{errors.boxes:.2g} pixels and {errors.scores:.2g} in score"
    print(printable(f"Wrote {args.out}. {name} is within {within} of PyTorch."))
