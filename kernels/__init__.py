"""The Triton back end, installed as `steelblocks.kernels`: one module for each operation.

Importing it raises ImportError, with the reason, if Triton is missing or cannot launch on a GPU that torch can use.
"""

from subprocess import CalledProcessError

import torch
import triton

if torch.cuda.is_available() and not triton.knobs.runtime.interpret:
    try:
        _driver = triton.runtime.driver.active  # builds a C module, as each kernel's first launch will
    except (RuntimeError, OSError, AssertionError, CalledProcessError) as error:
        raise ImportError(f"Triton cannot start; it needs GCC or Clang, and Python's headers ({error})") from error
