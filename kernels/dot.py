"""Matrix products on tensor cores, such as a tile of pixels × channels by a 1×1 convolution's weights."""

import torch
import triton
import triton.language as tl

from .launch import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


def conv_precision() -> str:
    """`PRECISION` for a product that stands in for a convolution: TF32 if torch lets cuDNN use it."""
    return "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "tf32x3"  # type: ignore[attr-defined]


def matmul_precision() -> str:
    """`PRECISION` for a product that stands in for `torch.matmul`. Three TF32 products give fp32's accuracy."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


@triton.jit
def rounded(x, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """An operand of a product. Left to themselves the tensor cores truncate to TF32, where torch's libraries round."""
    x = x.to(DTYPE)
    if _INTERPRETING:  # which multiplies bf16 as if it were integers, and has no TF32
        x = x.to(tl.float32)
    elif tl.float32 == DTYPE and PRECISION == "tf32":
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return x


@triton.jit
def dot(a, b, total, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """total + a @ b in fp32, with both operands rounded to `DTYPE`. `total` may be None; sides are 16 or more."""
    a, b = rounded(a, DTYPE, PRECISION), rounded(b, DTYPE, PRECISION)
    if tl.float32 == DTYPE:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total
