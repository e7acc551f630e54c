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


def unsupported_reason(device_index: int) -> str | None:
    """Why the kernels are not for this GPU. Before Ampere their products would miss the tensor cores, and spill."""
    if triton.knobs.runtime.interpret:
        return None
    with torch.cuda.device(device_index):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch >= 80:
        return None
    name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return f"they need an NVIDIA GPU of compute capability 8.0 (Ampere) or later, and this one is {name}"
