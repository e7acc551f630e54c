"""Find defects in images.

Boxes are x1, y1, x2, y2 in the upright image's own pixels, from 0. If an image cannot be read, the others are still
done, and the exit status is 1.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from steelblocks import weights
from steelblocks.cli import _options
from steelblocks.harness.report.text import printable

if TYPE_CHECKING:
    from steelblocks.harness.predictor import Prediction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files or folders")
    help = f"{_options.WEIGHTS_HELP} (default: {weights.DEFAULT})"
    parser.add_argument("--weights", type=Path, default=weights.FILES[weights.DEFAULT], metavar="FILE", help=help)
    _options.add_conf(parser.add_argument)
    _options.add_scale(parser)
    _options.add_white_level(parser)
    _options.add_nms_iou(parser)
    _options.add_device(parser)
    _options.add_precision(parser)
    _options.add_json(parser)
    parser.add_argument("--times", action="store_true", help="say how long each stage took")
    files = parser.add_argument_group("files to write, none of which may exist")
    files.add_argument("--save", type=Path, metavar="DIR", help="each image with its boxes drawn")
    files.add_argument("--coco", type=Path, metavar="FILE", help="COCO JSON")
    files.add_argument("--yolo", type=Path, metavar="DIR", help="YOLO text for each image, and classes.txt")
    files.add_argument("--csv", type=Path, metavar="FILE", help="a row for each box")


def _print(result: "Prediction", classes: Sequence[str], as_json: bool) -> None:
    from steelblocks.harness.report.results import rows_of

    rows = [(classes[x], score, box) for x, score, box in rows_of(result.detections)] if result.detections else []
    if as_json:
        detections = [{"class": name, "score": score, "box": box} for name, score, box in rows]
        content = {"detections": detections} if result.detections else {"error": result.error}
        print(json.dumps({"image": str(result.path), **content}), flush=True)
    elif result.detections:
        print(printable(f"{result.path}: {len(rows) or 'nothing'} found"))
        for name, score, box in rows:
            print(printable(f"  {name}  {score:.2f}  [{', '.join(f'{edge:.0f}' for edge in box)}]"))


def run(args: argparse.Namespace) -> int:
    from steelblocks.harness.predict import list_images
    from steelblocks.harness.predictor import Predictor
    from steelblocks.harness.report import results as files
    from steelblocks.harness.report.console import progress_bar, say

    device, checkpoint, paths = _options.device_of(args), _options.checkpoint_of(args), list_images(args.images)
    if args.coco and args.coco == args.csv:
        raise ValueError("--coco and --csv name the same file")
    files.refuse_existing([args.coco, args.csv])
    labels = files.plan_labels(paths, args.yolo) if args.yolo else {}
    if args.save:
        from steelblocks.harness.report.draw import save_picture  # matplotlib is slow to import

        pictures = files.plan_pictures(paths, args.save)
    for folder in filter(None, (args.coco and args.coco.parent, args.csv and args.csv.parent, args.yolo)):
        folder.mkdir(parents=True, exist_ok=True)  # now, rather than fail when the work is done
    if name := weights.shipped_name(args.weights):
        model = f"{checkpoint.config['name']} at {checkpoint.image_size} pixels"
        say(f"using the shipped model {name}, {model}; {weights.LIMIT} (see {weights.CARD})")
    predictor = Predictor(
        checkpoint, conf=args.conf, scale=args.scale, precision=args.precision, device=device, count=len(paths)
    )
    status, guesses, has_doubted, kept = 0, set(), False, []
    with progress_bar(len(paths) > 1 and not sys.stdout.isatty()) as bar:
        results = bar.track(predictor.stream(paths), len(paths), description="predicting")
        for result, path in zip(results, paths, strict=True):
            if result.detections is None:
                status = 1
                say(f"steelblocks predict: {path}: {result.error}")
            if result.guessed and result.pixel_max not in guesses:
                guesses.add(result.pixel_max)
                advice = "--white-level names the sensor's"
                say(f"warning: {result.pixel_max} is taken as white in {path} and images like it; {advice}")
            if result.doubt and not has_doubted:
                has_doubted = True
                say(f"warning: {path}: {result.doubt}")
            _print(result, checkpoint.classes, args.json)
            if args.coco or args.yolo or args.csv:
                kept.append(result)
            if args.save and result.detections:
                try:
                    save_picture(pictures[path], path, result.pixel_max, result.detections, checkpoint.classes)
                except (ValueError, MemoryError) as error:
                    status = 1
                    say(f"steelblocks predict: cannot draw {path}: {str(error) or 'out of memory'}")
    if args.coco:
        files.write_coco(args.coco, kept, checkpoint.classes)
    if args.yolo:
        files.write_yolo(args.yolo, labels, kept, checkpoint.classes)
    if args.csv:
        files.write_csv(args.csv, kept, checkpoint.classes)
    if args.times:
        stages = (f"{stage} {1000 * seconds / len(paths):.2f}" for stage, seconds in predictor.seconds.items())
        say(f"milliseconds for each image: {', '.join(stages)}")
    return status
