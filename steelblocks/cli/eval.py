"""Score a checkpoint on a data set: mAP, and what its thresholds find, miss and falsely flag.

With --recall or --out, each class's threshold is chosen on the split. Score the result on another split.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from steelblocks import weights
from steelblocks.cli import _options
from steelblocks.harness.scaling import describe_fitting

if TYPE_CHECKING:
    from steelblocks.harness.evaluate import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def fraction(text: str) -> float:
        if not 0 < (value := float(text)) <= 1:
            raise argparse.ArgumentTypeError(f"must be above 0 and at most 1, got {text}")
        return value

    _options.add_data(parser)
    parser.add_argument("--weights", type=Path, required=True, metavar="FILE", help=_options.WEIGHTS_HELP)
    parser.add_argument("--split", choices=("train", "val", "test", "all"), default="val", help="(default: val)")
    point = parser.add_mutually_exclusive_group()
    _options.add_conf(point.add_argument)
    point.add_argument("--recall", type=fraction, metavar="R", help="choose thresholds that find that share of defects")
    help = "the overlap from which those thresholds have found a defect; thin cracks need less (default: 0.5)"
    parser.add_argument("--iou", type=fraction, default=0.5, metavar="X", help=help)
    help = "write a checkpoint with those thresholds, or with ones chosen as in training, and with any --scale"
    parser.add_argument("--out", type=Path, metavar="FILE", help=help)
    parser.add_argument("--plots", type=Path, metavar="DIR", help="draw the curves and the confusion matrix there")
    parser.add_argument("--save", type=Path, metavar="DIR", help="draw each wrong image there, beside its truth")
    _options.add_scale(parser)
    _options.add_unlabelled(parser)
    _options.add_white_level(parser)
    _options.add_nms_iou(parser)
    _options.add_device(parser)
    _options.add_precision(parser)
    _options.add_json(parser)


def _thresholds(args: argparse.Namespace, scored: "Evaluation") -> list[float]:
    from steelblocks.harness.report.console import say
    from steelblocks.harness.thresholds import choose_thresholds, thresholds_for_recall

    stored = scored.checkpoint.thresholds_or(args.conf)
    if args.conf is not None or not (args.recall or args.out):
        return stored
    if not any(len(sample.labels) for sample in scored.samples):
        raise ValueError(f"thresholds cannot be chosen on the {args.split} split, which has no defects")
    say("the thresholds are chosen on these images, so expect a little less of them on others")
    if args.recall:
        return thresholds_for_recall(scored.samples, scored.detections, args.recall, stored, args.iou)
    return choose_thresholds(scored.samples, scored.detections, len(stored), args.iou)


def _write_checkpoint(args: argparse.Namespace, scored: "Evaluation", thresholds: list[float]) -> None:
    from steelblocks.harness.checkpoint import write_checkpoint
    from steelblocks.harness.report.console import say

    new = replace(scored.checkpoint, thresholds=thresholds, training={})
    if args.scale == "fit":
        new.scale, new.fitted_sizes = describe_fitting([(s.width, s.height) for s in scored.samples], new.image_size)
    elif args.scale:
        new.scale, new.fitted_sizes = args.scale, ()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    write_checkpoint(args.out, new)
    say(f"wrote {args.out}")


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.data import read_dataset
    from steelblocks.harness.data.seen import trained_on
    from steelblocks.harness.evaluate import evaluate
    from steelblocks.harness.metrics import confusion_matrix, measure
    from steelblocks.harness.report import console
    from steelblocks.harness.report.results import plan_pictures, refuse_existing

    device, checkpoint = _options.device_of(args), _options.checkpoint_of(args)
    refuse_existing([args.out])
    dataset = read_dataset(args.data, args.unlabelled)
    for folder in filter(None, (args.plots, args.save)):
        dataset.refuse_output(folder)
    if args.plots and (args.plots / "run.json").exists():
        raise FileExistsError(f"{args.plots} holds a run's own pictures; name another folder for --plots")
    pictures = plan_pictures([sample.path for sample in dataset.samples], args.save) if args.save else {}
    console.warn_of(dataset.problems)
    checkpoint.trained_on = trained_on(checkpoint.trained_on, args.weights, dataset)
    if not checkpoint.trained_on:
        console.say(f"{args.weights} does not say which images it was trained on, so none can be left out")
    if name := weights.shipped_name(args.weights):
        console.say(f"{name} was trained on four fifths of NEU-DET, and knows those images")
    scored = evaluate(checkpoint, dataset, args.split, device, args.precision, args.scale)
    samples, found, classes, thresholds = (
        scored.samples,
        scored.detections,
        checkpoint.classes,
        _thresholds(args, scored),
    )
    metrics = measure(samples, found, classes, thresholds, args.iou)
    for name, row in metrics.summary["per_class"].items() if args.recall else ():
        if (reached := row["defect_recall"]) is None:
            console.say(f"warning: the split has no {name}, so its threshold stays {row['conf']:.3f}")
        elif reached < args.recall:
            console.say(f"warning: no threshold finds more than {reached:.2f} of {name}")
    if args.out:
        _write_checkpoint(args, scored, thresholds)
    if args.plots:
        from steelblocks.harness.report.plots import plot_scores  # matplotlib is slow to import

        args.plots.mkdir(parents=True, exist_ok=True)
        plot_scores(args.plots, metrics, confusion_matrix(samples, found, len(classes)))
    if args.save:
        from steelblocks.harness.report.draw import save_comparison

        for sample, passed in ((samples[x.position], found[x.position].over(thresholds)) for x in metrics.wrong):
            save_comparison(pictures[sample.path], sample, scored.checkpoint.pixel_max, passed, classes)
    wrong = [
        {"image": str(samples[x.position].path), "fault": x.fault, "missed": x.missed, "false_alarms": x.false_alarms}
        for x in metrics.wrong
    ]
    if args.json:
        print(
            json.dumps(
                metrics.summary | ({"trained_images": scored.trained} if scored.trained else {}) | {"wrong": wrong}
            )
        )
    else:
        console.print_scores(metrics.summary)
        console.print_wrong(wrong)
