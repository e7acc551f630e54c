"""Score a checkpoint on a data set: precision, recall, mAP50, mAP50-95 and false alarms, by class."""

import argparse
import json
from pathlib import Path

from steelblocks import weights
from steelblocks.cli import _options
from steelblocks.cli._memory import keep_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_data(parser)
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help=_options.WEIGHTS_HELP)
    parser.add_argument("--split", choices=("train", "val", "test", "all"), default="val", help="(default: val)")
    parser.add_argument("--plots", type=Path, metavar="DIR", help="draw the curves and the confusion matrix there")
    _options.add_unlabelled(parser)
    _options.add_white_level(parser)
    _options.add_nms_iou(parser)
    _options.add_device(parser)
    _options.add_precision(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.data import read_dataset
    from steelblocks.harness.data.seen import trained_on
    from steelblocks.harness.evaluate import evaluate
    from steelblocks.harness.report import console

    device, checkpoint = _options.device_of(args), _options.checkpoint_of(args)
    dataset = read_dataset(args.data, args.unlabelled)
    if args.plots:
        dataset.refuse_output(args.plots)
        if (args.plots / "run.json").exists():
            raise FileExistsError(f"{args.plots} holds a run's own pictures; name another folder for --plots")
    console.warn_of(dataset.problems)
    checkpoint.trained_on = trained_on(checkpoint.trained_on, args.weights, dataset)
    if not checkpoint.trained_on:
        console.say(f"{args.weights} does not say which images it was trained on, so none can be left out")
    if weights.locate(args.weights) == weights.FILE:
        console.say(f"{weights.NAME} was trained on four fifths of NEU-DET, and knows those images")
    keep_freed_memory()
    summary = evaluate(checkpoint, dataset, args.split, device, args.plots, args.precision)
    if args.json:
        print(json.dumps(summary))
    else:
        console.print_scores(summary)
