"""What the threads of a warp or a block do together: barriers, shuffles and reductions."""

import numpy as np

from tests.gpusim.faults import Fault
from tests.gpusim.formats import DTYPES, S32, U32

_SOURCE_LANES = {
    "bfly": lambda lane, b, segment: lane ^ b,
    "idx": lambda lane, b, segment: lane & segment | b & ~segment,
    "up": lambda lane, b, segment: lane - b,
    "down": lambda lane, b, segment: lane + b,
}
_REDUCTIONS = {
    **{"add": np.add, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}


def nothing(threads, *operands):
    """For fences and waits that threads in lock step have no need of."""


def _barrier(threads, name):
    threads.turn = threads.turn + 32 * (threads.mask is None or threads.mask)
    if threads.mask is None:
        threads.shared.barrier()
        return
    arrived = threads.mask.reshape(threads.blocks, -1)
    if (arrived.any(1) != arrived.all(1)).any():
        raise Fault("a barrier that only some threads reach")
    threads.shared.barrier(arrived[:, 0])


def _shuffle(opcode):
    mode = opcode.modifiers[1]
    source_lane = _SOURCE_LANES[mode]

    def execute(threads, d, a, b, c, members):
        lane, c = threads.lane, threads.read(c, S32)
        segment = c >> 8 & 31
        source, bound = source_lane(lane, threads.read(b, S32) & 31, segment), lane & segment | c & 31 & ~segment
        inside = source >= bound if mode == "up" else source <= bound
        shuffled = threads.read(a, U32)[threads.index + (source - lane) * inside]
        for register, value in zip(d.split("|"), (shuffled, inside), strict=False):
            threads.write(register, value)

    return execute


def _reduce(opcode):
    dtype, function = DTYPES[opcode.types[0]], _REDUCTIONS[opcode.modifiers[1]]

    def execute(threads, d, a, members):
        if (threads.read(members, S32) != -1).any():
            raise NotImplementedError("a reduction over part of a warp")
        threads.write(d, function.reduce(threads.read(a, dtype).reshape(-1, 32), 1, dtype).repeat(32))

    return execute


BUILDERS = {
    **dict.fromkeys(["bar", "barrier"], lambda opcode: nothing if "warp" in opcode.modifiers else _barrier),
    "fence": lambda opcode: nothing,
    "shfl": _shuffle,
    "redux": _reduce,
}
