"""Ctrl-C while the `steelblocks` command starts. In any other program, importing this does nothing.

Python imports the package, and so torch, before any of the command's code. An interrupt in those seconds would end in a
traceback, or an abort inside torch's C++.
"""

import os
import signal
import sys


def _is_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # while Python looks for the module, whose name comes just before its arguments
        return sys.orig_argv[-len(sys.argv)] in ("steelblocks", "-msteelblocks")
    is_worker = "multiprocessing" in sys.modules  # which is given the command's arguments
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "steelblocks" and not is_worker


def _leave(*_: object) -> None:
    os.write(2, b"steelblocks: interrupted\n")
    os._exit(130)


def finish() -> None:
    """From here on, Ctrl-C raises KeyboardInterrupt again."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
