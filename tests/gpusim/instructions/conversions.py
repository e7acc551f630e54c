"""Moves between registers, with packing, unpacking and conversion."""

import numpy as np

from tests.gpusim.formats import DTYPES, F32, UNSIGNED, decode, encode
from tests.gpusim.instructions.arithmetic import require_known
from tests.gpusim.threads import EVERY

_TO_WHOLE = {"rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil, "rni": np.rint}


def _move(opcode):
    dtype = DTYPES[opcode.types[0]]

    def execute(threads, d, a):
        if isinstance(a, list):
            threads.write(d, threads.read_columns(a, EVERY, UNSIGNED[dtype.itemsize // len(a)]).view(dtype)[:, 0])
        elif isinstance(d, list):
            parts = threads.read(a, dtype).view(UNSIGNED[dtype.itemsize // len(d)]).reshape(-1, len(d))
            for register, part in zip(d, parts.T.copy(), strict=True):
                threads.write(register, part)
        else:
            threads.write(d, threads.read(a, dtype))

    return execute


def _convert(opcode):
    target, source = opcode.types
    require_known(opcode, ["rna" if target == "tf32" else "rn", "ftz", "sat", *_TO_WHOLE])
    to_whole = opcode.choose(_TO_WHOLE)

    def execute_pair(threads, d, high, low):
        threads.write(d, encode(threads.read_columns([low, high], EVERY, F32).ravel(), target))

    def execute(threads, d, a):
        values = decode(threads.read(a, DTYPES[source]), source)
        if to_whole:
            values = to_whole(values)
        if "f" not in target and ("f" in source or "sat" in opcode.modifiers):
            limits = np.iinfo(DTYPES[target])
            values = np.where(values == values, values, 0).astype(np.longdouble).clip(limits.min, limits.max)
        elif "sat" in opcode.modifiers:
            values = np.fmin(np.fmax(values, 0), 1)
        threads.write_extended(d, encode(values, target))

    return execute_pair if target.endswith("x2") else execute


BUILDERS = {"mov": _move, "cvta": _move, "cvt": _convert}
