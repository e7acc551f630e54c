"""The CUDA C++ back end. Importing it raises ImportError, with the reason, if it cannot run on the current device."""

import importlib
from typing import NamedTuple

import torch

try:
    native = importlib.import_module("steelblocks._cuda")
except ModuleNotFoundError as error:
    raise ImportError("the CUDA module was not built; put nvcc on PATH, then reinstall steelblocks") from error

try:
    native.check_device(device=torch.cuda.current_device())
except RuntimeError as error:
    raise ImportError(
        f"the CUDA module cannot run here ({error}); update the driver, or reinstall steelblocks with an nvcc that the "
        "driver supports and this GPU in TORCH_CUDA_ARCH_LIST"
    ) from error


class Stream(NamedTuple):
    device: int
    handle: int


def current_stream() -> Stream:
    return Stream(torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)
