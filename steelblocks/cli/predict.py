"""Find defects in images.

Boxes are x1, y1, x2, y2 in the upright image's own pixels, from 0. If an image cannot be read, the others are still
done, and the exit status is 1.
"""

import argparse
import json
import sys
from pathlib import Path

from steelblocks import weights
from steelblocks.cli import _options
from steelblocks.cli._memory import keep_freed_memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGES", help="files or folders")
    help = f"{_options.WEIGHTS_HELP} (default: that one)"
    parser.add_argument("--weights", type=Path, default=weights.FILE, metavar="FILE", help=help)
    parser.add_argument("--conf", type=float, default=0.25, metavar="C", help="the score to pass (default: 0.25)")
    parser.add_argument("--save", type=Path, metavar="DIR", help="write each image there with its boxes drawn")
    _options.add_white_level(parser)
    _options.add_nms_iou(parser)
    _options.add_device(parser)
    _options.add_precision(parser)
    _options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from steelblocks.harness.predict import list_images, predict
    from steelblocks.harness.report.console import printable, progress_bar, say

    if not 0 <= args.conf <= 1:
        raise ValueError(f"--conf must be from 0 to 1, got {args.conf}")
    device, checkpoint, paths = _options.device_of(args), _options.checkpoint_of(args), list_images(args.images)
    if args.save:
        from steelblocks.harness.report.draw import plan_pictures, save_picture  # matplotlib is slow to import

        pictures = plan_pictures(paths, args.save)
    if weights.locate(args.weights) == weights.FILE:
        model = f"{checkpoint.model.config['name']} at {checkpoint.image_size} pixels"
        say(f"using the shipped model {weights.NAME}, {model}; {weights.LIMIT} (see {weights.CARD})")
    keep_freed_memory()
    status, guesses = 0, set()
    with progress_bar(len(paths) > 1 and not sys.stdout.isatty()) as bar:
        results = predict(checkpoint, paths, args.conf, device, args.precision)
        for result in bar.track(results, len(paths), description="predicting"):
            if (found := result.detections) is None:
                status = 1
                say(f"steelblocks predict: {result.path}: {result.error}")
                if args.json:
                    print(json.dumps({"image": str(result.path), "error": result.error}), flush=True)
                continue
            if result.guessed and result.pixel_max not in guesses:
                guesses.add(result.pixel_max)
                advice = "--white-level names the sensor's"
                say(f"warning: {result.pixel_max} is taken as white in {result.path} and images like it; {advice}")
            names = [checkpoint.classes[label] for label in found.labels]
            rows = list(
                zip(names, found.scores.astype(float).round(5).tolist(), found.boxes.round(2).tolist(), strict=True)
            )
            if args.json:
                detections = [{"class": name, "score": score, "box": box} for name, score, box in rows]
                print(json.dumps({"image": str(result.path), "detections": detections}), flush=True)
            else:
                print(printable(f"{result.path}: {len(rows) or 'nothing'} found"))
                for name, score, box in rows:
                    print(printable(f"  {name}  {score:.2f}  [{', '.join(f'{edge:.0f}' for edge in box)}]"))
            if args.save:
                try:
                    save_picture(pictures[result.path], result.path, result.pixel_max, found, checkpoint.classes)
                except (ValueError, MemoryError) as error:
                    status = 1
                    say(f"steelblocks predict: cannot draw {result.path}: {str(error) or 'out of memory'}")
    return status
