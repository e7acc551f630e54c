"""From Hopper on, a kernel can start while the one before it finishes, which hides its launch and its index arithmetic.

Such a kernel is launched with `**early_start(device)`, and every program calls `await_inputs` before it touches memory.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents
from triton.language.target_info import cuda_capability_geq

from .launch import INTERPRETING

_COMPILED = tl.constexpr(not INTERPRETING)
_WAIT = tl.constexpr("{.reg .pred p; setp.ne.s32 p, $1, 0x80000000; @p griddepcontrol.wait; mov.b32 $0, $1;}")


@functools.cache
def early_start(device: torch.device) -> dict[str, Any]:
    able = device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"launch_pdl": True} if able else {}


@triton.jit
def await_inputs(index):
    """Waits until earlier kernels have finished, and lets the next one start.

    `index` is the last int32 value or tile that the program can work out beforehand; any will do but -2³¹. Unless the
    wait seems to depend on it, the assembler moves the wait to the kernel's first line.
    """
    if _COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(_WAIT, "=r,r", [index], tl.int32, False, 1)
        gdc_launch_dependents()
