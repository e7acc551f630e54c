"""The activations and their derivatives, on fp32 values. `KIND` is a value of `ops.activation.ACTIVATION_CODES`."""

import triton
import triton.language as tl

SILU = tl.constexpr(1)
GELU = tl.constexpr(2)
SIGMOID = tl.constexpr(3)
RELU = tl.constexpr(4)
RELU6 = tl.constexpr(5)
HARDSWISH = tl.constexpr(6)


@triton.jit
def sigmoid(x):
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # a third of the instructions of `exp` and a division
    return root * root


@triton.jit
def _normal_tail(x):
    """Φ(−|x|), in a quarter of the instructions of `erf`. It, and its product with x, are within 7e-7.

    The polynomial is a weighted minimax fit of its base-2 logarithm, and falls for ever.
    """
    a = tl.abs(x)
    return tl.exp2(((((-0.00050287083 * a + 0.0073006798) * a - 0.052388065) * a - 0.45936818) * a - 1.1510702) * a - 1)


@triton.jit
def gelu_with_derivative(x):
    tail, density = _normal_tail(x), tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361592)
    cdf = tl.where(x < 0, tail, 1.0 - tail)
    return x * cdf, cdf + x * density


@triton.jit
def activate(x, KIND: tl.constexpr):
    if KIND == SILU:
        x = x * sigmoid(x)
    elif KIND == GELU:
        x = tl.maximum(x, 0.0) - tl.abs(x) * _normal_tail(x)
    elif KIND == SIGMOID:
        x = sigmoid(x)
    elif KIND == RELU:
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == RELU6:
        x = tl.clamp(x, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL)
    elif KIND == HARDSWISH:
        x = x * tl.clamp(x * (1 / 6) + 0.5, 0.0, 1.0)
    return x


@triton.jit
def finish(sums, skip, KIND: tl.constexpr, SKIP_FIRST: tl.constexpr):
    """A convolution's epilogue. `skip` is a tile of any dtype, or None."""
    if skip is None:
        sums = activate(sums, KIND)
    elif SKIP_FIRST:
        sums = activate(sums + skip.to(tl.float32), KIND)
    else:
        sums = activate(sums, KIND) + skip.to(tl.float32)
    return sums


@triton.jit
def derivative(x, KIND: tl.constexpr):
    """Of `activate`, at `x`."""
    if KIND == SILU:
        gate = sigmoid(x)
        result = gate * (1.0 + x * (1.0 - gate))
    elif KIND == GELU:
        _, result = gelu_with_derivative(x)
    elif KIND == SIGMOID:
        small = tl.exp2(tl.abs(x) * -1.4426950408889634)  # σ · (1 − σ) would cancel near 1
        root = tl.rsqrt(1.0 + small)
        result = small * (root * root) * (root * root)
    elif KIND == RELU:
        result = tl.where(x <= 0, 0.0, 1.0)
    elif KIND == RELU6:
        result = tl.where((x <= 0) | (x >= 6), 0.0, 1.0)
    elif KIND == HARDSWISH:
        result = tl.where(x <= -3, 0.0, tl.where(x < 3, x * (1 / 3) + 0.5, 1.0))
    else:
        result = tl.full(x.shape, 1.0, tl.float32)
    return result


@triton.jit
def activate_with_derivative(x, KIND: tl.constexpr):
    if KIND == GELU:
        value, slope = gelu_with_derivative(x)
    else:
        value, slope = activate(x, KIND), derivative(x, KIND)
    return value, slope
