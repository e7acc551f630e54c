"""The `steelblocks` command.

Each module here is one command: its docstring is the help, `add_arguments(parser)` declares the options, and
`run(args)` does the work and may return an exit status. What needs an extra is imported inside `run`. A user's mistake
is raised as ValueError or OSError, and is printed as one line. A module whose name starts with `_` is not a command.
"""

import argparse
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import torch

from steelblocks import __version__
from steelblocks.backends import BackendUnavailableError

EXTRAS = {
    "export": ("onnx", "onnxruntime", "onnxscript"),
    "train": ("cv2", "PIL", "pycocotools", "safetensors", "rich", "scipy", "matplotlib", "yaml"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="steelblocks", description="Fused layers and detectors for steel defects.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            text = module.__doc__ or ""
            command = commands.add_parser(found.name, help=text.partition("\n")[0], description=text)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class or a file may have a name that the terminal cannot spell
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    args = build_parser().parse_args(argv)
    try:
        return args.run(args) or 0
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next((name for name, packages in EXTRAS.items() if package in packages), None)
        if extra is None:
            raise
        message, status = f"{package} is not installed; run: pip install 'steelblocks[{extra}]'", 1
    except (MemoryError, torch.OutOfMemoryError):
        advice = "; a smaller --batch-size or --image-size needs less" if args.command == "train" else ""
        message, status = f"out of memory{advice}", 1
    except (ValueError, OSError, FloatingPointError, BackendUnavailableError) as error:
        message, status = " ".join(str(error).splitlines()), 1
    print(f"steelblocks {args.command}: {message}", file=sys.stderr)
    return status
