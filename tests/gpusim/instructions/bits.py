"""Shifts, bit fields and byte permutations. NumPy, like PTX, shifts everything out when the count passes the width."""

import numpy as np

from tests.gpusim.formats import DTYPES, U32, U64
from tests.gpusim.instructions.arithmetic import require_known


def _shift(opcode):
    dtype, shift = DTYPES[opcode.types[0]], np.left_shift if opcode.name == "shl" else np.right_shift

    def execute(threads, d, a, b):
        count = np.minimum(threads.read(b, U32), 64).astype(dtype)
        threads.write(d, shift(threads.read(a, dtype), count))

    return execute


def _funnel_shift(opcode):
    def execute(threads, d, a, b, c):
        pair, count = threads.read(b, U32).astype(U64) << 32 | threads.read(a, U32), threads.read(c, U32)
        count = count & 31 if "wrap" in opcode.modifiers else np.minimum(count, 32)
        threads.write(d, (pair << count >> 32 if "l" in opcode.modifiers else pair >> count).astype(U32))

    return execute


def _extract_field(opcode):
    dtype = DTYPES[opcode.types[0]]
    width = 8 * dtype.itemsize

    def execute(threads, d, a, b, c):
        start, length = (threads.read(x, U32).astype(dtype) for x in (b, c))
        end = np.minimum(start + length, width)
        threads.write(d, threads.read(a, dtype) << (width - end) >> (width - end + start))

    return execute


def _insert_field(opcode):
    dtype = DTYPES[opcode.types[0]]

    def execute(threads, f, a, b, c, d):
        start, length = (threads.read(x, U32).astype(dtype) for x in (c, d))
        field = ((1 << length) - 1) << start
        threads.write(f, threads.read(b, dtype) & ~field | threads.read(a, dtype) << start & field)

    return execute


def _count_ones(opcode):
    dtype = DTYPES[opcode.types[0]]
    return lambda threads, d, a: threads.write(d, np.bitwise_count(threads.read(a, dtype)).astype(U32))


def _permute(opcode):
    require_known(opcode, [])

    def execute(threads, d, a, b, c):
        pair, selectors = threads.read(b, U32).astype(U64) << 32 | threads.read(a, U32), threads.read(c, U32)
        selector = selectors >> np.arange(0, 16, 4, dtype=U32)[:, None]
        picked = (pair >> (selector & 7) * 8).astype(np.uint8)
        picked = np.where(selector & 8, (picked >> 7) * 255, picked)  # the byte's sign, spread over it
        threads.write(d, np.ascontiguousarray(picked.T).view(U32)[:, 0])

    return execute


BUILDERS = {
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "popc": _count_ones,
    "prmt": _permute,
}
