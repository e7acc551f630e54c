"""The activations and their slopes, on fp32 values. `KIND` is a value of `ops.activation.ACTIVATION_CODES`."""

import triton
import triton.language as tl

SILU = tl.constexpr(1)
GELU = tl.constexpr(2)
SIGMOID = tl.constexpr(3)


@triton.jit
def sigmoid(x):
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # a third of the instructions of `exp` and a division
    return root * root


@triton.jit
def _normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def activate(x, KIND: tl.constexpr):
    if KIND == SILU:
        x = x * sigmoid(x)
    elif KIND == GELU:
        x = x * _normal_cdf(x)
    elif KIND == SIGMOID:
        x = sigmoid(x)
    return x


@triton.jit
def slope(x, KIND: tl.constexpr):
    """The derivative of `activate` at `x`."""
    if KIND == SILU:
        gate = sigmoid(x)
        result = gate * (1.0 + x * (1.0 - gate))
    elif KIND == GELU:
        result = _normal_cdf(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == SIGMOID:
        gate = sigmoid(x)
        result = gate * (1.0 - gate)
    else:
        result = tl.full(x.shape, 1.0, tl.float32)
    return result
