"""Ctrl-C and garbage collection while the `steelblocks` command starts. Any other program is left as it is.

Python imports the package, and so torch, before any of the command's code. An interrupt in those seconds would end in a
traceback, or an abort inside torch's C++. The imports leave next to no garbage, and searching them for it is slow.
"""

import gc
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
    """From here on, Ctrl-C raises KeyboardInterrupt again, and what is made is collected."""
    if _IS_COMMAND and not gc.isenabled():
        gc.freeze()
        gc.enable()
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _IS_COMMAND := _is_command():
    gc.disable()
if _IS_COMMAND and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
