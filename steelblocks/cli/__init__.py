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
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import torch

from steelblocks import __version__, _startup
from steelblocks.backends import BackendUnavailableError
from steelblocks.harness.report.text import printable

EXTRAS = {
    "train": ("cv2", "PIL", "OpenImageIO", "safetensors", "rich", "scipy", "matplotlib", "yaml", "filelock"),
    "export": ("onnx", "onnxruntime", "onnxscript", "safetensors"),
}
# Few libraries raise MemoryError. These are the words of torch, cuBLAS, oneDNN, OpenCV, ONNX Runtime and the system.
_NO_MEMORY = re.compile(
    "out of memory|allocate memory|not enough memory|insufficient memory|failed to allocate|bad_alloc|alloc_failed"
    "|could not create a primitive$|can't start new thread|failed to map segment|by signal: (killed|bus error)",
    re.IGNORECASE,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\n")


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


def _one_line(text: object) -> str:
    return printable(" ".join(str(text).splitlines()))


def _explain(error: Exception, command: str) -> str | None:
    """What the user can put right, or None for a fault of ours."""
    text = str(error)
    if "in DataLoader worker" in text:  # the worker's traceback comes before its message
        text = text.strip().rpartition("\n")[2].partition(": ")[2]
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        extra = next((name for name in (command, *EXTRAS) if package in EXTRAS.get(name, ())), None)
        return extra and f"{package} is not installed; run: pip install 'steelblocks[{extra}]'"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
        return "out of memory" + ("; a smaller --batch-size or --image-size needs less" if command == "train" else "")
    return text if isinstance(error, ValueError | OSError | FloatingPointError | BackendUnavailableError) else None


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class or a file may have a name that the terminal cannot spell
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_: f"warning: {_one_line(message)}\n"
    args = build_parser().parse_args(argv)
    try:
        _startup.finish()
        return args.run(args) or 0
    except KeyboardInterrupt:
        message, status = "interrupted", 130
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):  # as an interrupted import may give
            message, status = "interrupted", 130
        elif explained := _explain(error, args.command):
            message, status = explained, 1
        else:
            raise
    print(f"steelblocks {args.command}: {_one_line(message)}", file=sys.stderr)
    return status
