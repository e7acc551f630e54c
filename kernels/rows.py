"""Channels-last maps as one row for each pixel of the batch, and what a kernel does to a tile before it stores it.

A norm is BatchNorm's weight, bias, mean, variance and eps.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from .activation import GELU, activate, sigmoid, slope
from .launch import INTERPRETING

Norm = tuple[Tensor, Tensor, Tensor, Tensor, float]

_COMPILED = tl.constexpr(not INTERPRETING)
# Φ(x) is nearly (1 + tanh(x(A + Bx² + Cx⁴)))/2, which gives GELU to 3·10⁻⁵ and its slope to 2·10⁻⁴.
_A, _B, _C = tl.constexpr(0.797507884), tl.constexpr(0.037005646), tl.constexpr(-0.000351516789)


def as_norm(*tensors: Any, eps: float) -> Norm:
    weight, bias, mean, variance = (tensor.contiguous() for tensor in tensors)
    return weight, bias, mean, variance, float(eps)


@triton.jit
def read_rows(parts, PART: tl.constexpr, PITCH: tl.constexpr, pixel, channel, count):
    """A tile of maps that lie side by side, in their own dtype. If there are several, each starts on 16 bytes."""
    columns = parts[0] + channel
    for index in tl.static_range(1, len(parts)):
        columns = tl.where(channel < index * PART, columns, parts[index] + (channel - index * PART))
    pointers = columns[None, :] + pixel.to(tl.int64)[:, None] * PITCH
    if len(parts) > 1 and PART % 8 == 0:  # a choice between pointers halves the alignment that Triton sees
        pointers = tl.multiple_of(pointers, (2, 16))
    return tl.load(pointers, (pixel < count)[:, None] & (channel < len(parts) * PART)[None, :], 0.0)


@triton.jit
def write_rows(target, WIDTH: tl.constexpr, row, column, rows, values):
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(target + row.to(tl.int64)[:, None] * WIDTH + column[None, :], values, inside)


@triton.jit
def read_vector(values, index, SIZE: tl.constexpr):
    return tl.load(values + index, index < SIZE, 0.0).to(tl.float32)


@triton.jit
def norm_terms(norm, index, SIZE: tl.constexpr):
    """The mean, 1/σ, scale and bias. Scales past the norm's end are zero."""
    inverse = tl.where(index < SIZE, tl.rsqrt(read_vector(norm[3], index, SIZE) + norm[4]), 0.0)
    scale = inverse * read_vector(norm[0], index, SIZE)
    return read_vector(norm[2], index, SIZE), inverse, scale, read_vector(norm[1], index, SIZE)


@triton.jit
def normalised(values, norm, index, SIZE: tl.constexpr):
    if norm is not None:
        mean, _, scale, bias = norm_terms(norm, index, SIZE)
        values = (values - mean[None, :]) * scale[None, :] + bias[None, :]
    return values


@triton.jit
def _fitted_tanh(x):
    square = tl.minimum(x * x, 49.0)
    x *= _A + square * (_B + square * _C)
    if _COMPILED and cuda_capability_geq(7, 5):
        x = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        x = 2.0 * sigmoid(2.0 * x) - 1.0
    return x, square


@triton.jit
def gelu(x, DTYPE: tl.constexpr):
    """As exact as `DTYPE` can tell. In half precision that takes a quarter of the instructions."""
    return activate(x, GELU) if tl.float32 == DTYPE else x * (0.5 + 0.5 * _fitted_tanh(x)[0])


@triton.jit
def gelu_slope(x, DTYPE: tl.constexpr):
    if tl.float32 == DTYPE:
        result = slope(x, GELU)
    else:
        tanh, square = _fitted_tanh(x)
        rise = 0.5 * _A + square * (1.5 * _B + square * (2.5 * _C))
        result = (0.5 + 0.5 * tanh) + x * rise * (1.0 - tanh * tanh)
    return result
