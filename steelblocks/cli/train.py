"""Train a detector.

Writes best.safetensors, last.safetensors, the run's record and its pictures to the --out folder.
"""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from steelblocks.cli import _options
from steelblocks.cli._memory import keep_freed_memory
from steelblocks.harness.training.recipe import Recipe
from steelblocks.models import Switches, list_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_data(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run's folder")
    parser.add_argument("--resume", action="store_true", help="continue the run in DIR, with its own settings")
    help = "yolo11n (default), yolo11n-llr or efas-yolo-n; or s, m, l or x for n"
    parser.add_argument("--model", dest="name", choices=list_models(), metavar="NAME", help=help)
    parser.add_argument("--in-channels", type=int, choices=(1, 3), help="1 for a grey-level model (default: 3)")
    parser.add_argument("--weights", metavar="FILE", help=f"fine-tune {_options.WEIGHTS_HELP}")
    parser.add_argument("--teachers", nargs="+", metavar="FILE", help="checkpoints whose outputs are learnt too")
    _options.add_unlabelled(parser)
    _options.add_white_level(parser)
    _options.add_device(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="processes that prepare batches (default: by cores)")
    parser.add_argument("--no-cuda-graphs", action="store_true", help="launch a GPU's kernels one by one")
    recipe = parser.add_argument_group(
        "recipe", "The defaults are for a large set of crops; frames and small sets get their own."
    )
    for setting in fields(Recipe):
        help, choices = f"{setting.metadata['help']} (default: {setting.default})", setting.metadata["choices"]
        metavar = None if choices else "N" if isinstance(setting.default, int) else "X"
        recipe.add_argument(
            _flag(setting.name), type=type(setting.default), choices=choices, metavar=metavar, help=help
        )
    switches = parser.add_argument_group("ablation switches", "The model's name sets their defaults.")
    for setting in fields(Switches):
        kinds: dict[type, dict[str, Any]] = {
            bool: {"action": argparse.BooleanOptionalAction},
            tuple: {"type": int, "nargs": "+", "metavar": "N"},
            int: {"type": int, "metavar": "N"},
            str: {"choices": setting.metadata["choices"]},
        }
        switches.add_argument(_flag(setting.name), help=setting.metadata["help"], **kinds[type(setting.default)])


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def run(args: argparse.Namespace) -> None:
    from steelblocks.harness.report.console import print_scores, printable
    from steelblocks.harness.training.run_folder import INPUTS
    from steelblocks.harness.training.train import train

    names = [
        "resume",
        "device",
        "workers",
        "in_channels",
        *INPUTS,
        *(s.name for s in (*fields(Recipe), *fields(Switches))),
    ]
    options = {name: getattr(args, name) for name in names}
    keep_freed_memory()
    if results := train(args.name, args.data, args.out, cuda_graphs=not args.no_cuda_graphs, **options):
        best, last = results["best"], results["last"]
        print(printable(f"{args.out / 'best.safetensors'}, epoch {best['epoch']}, on the validation split:"))
        print_scores(best)
        print(f"last epoch, {last['epoch']}: mAP50 {last['map50']:.3f}, mAP50-95 {last['map50_95']:.3f}")
