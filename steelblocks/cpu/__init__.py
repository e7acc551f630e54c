"""The CPU back end: threaded SIMD C++ that works in fp32, channels-last.

Importing it loads the build for the instruction set that torch itself uses, which ATEN_CPU_CAPABILITY can lower.
"""

import ctypes
import importlib

import torch

INSTRUCTION_SET = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")

try:
    native = importlib.import_module(f"steelblocks._cpu_{INSTRUCTION_SET}")
except ModuleNotFoundError as error:
    raise ImportError("the extension was not built; install GCC or Clang, then reinstall steelblocks") from error

_torch = ctypes.CDLL(torch._C.__file__)
native.set_thread_pool(
    *(
        ctypes.cast(function, ctypes.c_void_p).value
        for function in (_torch.torch_parallel_for, _torch.torch_get_num_threads)
    )
)
