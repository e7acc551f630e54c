"""The CPU back end: threaded SIMD C++ that works in fp32, channels-last.

Importing it loads the build for the instruction set that torch itself uses, which ATEN_CPU_CAPABILITY can lower.
"""

import ctypes
import importlib
import sys
from types import ModuleType

import torch

from steelblocks import _torch

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
INSTRUCTION_SET = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def load(instruction_set: str) -> ModuleType:
    """One build of the kernels, running on torch's thread pool. Raises ImportError with the cause if there is none."""
    if sys.platform == "win32":
        raise ImportError("they are not built for Windows")
    try:
        module = importlib.import_module(f"steelblocks._cpu_{instruction_set}")
    except ModuleNotFoundError as error:
        raise ImportError("the extension was not built; install GCC or Clang, then reinstall steelblocks") from error
    try:
        library = ctypes.CDLL(_torch.EXTENSION_FILE)
        functions = library.torch_parallel_for, library.torch_get_num_threads
    except (OSError, AttributeError) as error:
        raise ImportError(f"this build of torch does not share its thread pool ({error})") from error
    parallel_for, get_num_threads = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    module.set_thread_pool(parallel_for=parallel_for, get_num_threads=get_num_threads)
    return module


native = load(INSTRUCTION_SET)
