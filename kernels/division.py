"""Division by a run-time size in two instructions, where a GPU's own takes twenty."""

import triton
import triton.language as tl


def reciprocal(divisor: int) -> int:
    """A multiplier and a shift in one 64-bit number, exact for dividends below 2³⁰. Do not specialise on it."""
    shift = 30 + (divisor - 1).bit_length()
    return shift << 32 | (1 << shift) // divisor + 1


@triton.jit
def quotient(values, reciprocal):
    product = values.to(tl.uint32).to(tl.uint64) * tl.cast(reciprocal, tl.uint32).to(tl.uint64)
    return (product >> tl.cast(reciprocal >> 32, tl.uint64)).to(tl.int32)


@triton.jit
def whole(count, VECTOR: tl.constexpr):
    """`count`, now known to be a multiple of `VECTOR`."""
    return count // VECTOR * VECTOR
