"""Loads, stores, atomics and asynchronous copies."""

from typing import NamedTuple

import numpy as np

from tests.gpusim.formats import DTYPES, U32, decode, encode
from tests.gpusim.ptx import as_list, literal, split_address

_UPDATES = {"add": np.add, "min": np.minimum, "max": np.maximum, "exch": lambda old, new: new}


def _space(opcode):
    spaces = {modifier.partition(":")[0] for modifier in opcode.modifiers} & {"global", "shared", "param"}
    return spaces.pop()


def _load(opcode):
    dtype, space = DTYPES[opcode.types[0]], _space(opcode)

    def execute_parameter(threads, d, a):
        name, offset = split_address(a)
        threads.write_extended(d, np.frombuffer(threads.parameters[name], dtype, 1, offset).repeat(threads.count))

    def execute(threads, d, a, cache_policy=None):
        registers, lanes = as_list(d), threads.lanes()
        size = dtype.itemsize * len(registers)
        if space == "shared":
            data = threads.shared.read(threads, lanes, threads.shared_addresses(a, lanes), size)
        else:
            access = threads.memory.access("read", threads, lanes, threads.global_addresses(a, lanes), size)
            data = access.of(threads.memory.bytes)
        threads.write_columns(registers, lanes, data.view(dtype))

    return execute_parameter if space == "param" else execute


def _store(opcode):
    dtype, space = DTYPES[opcode.types[0]], _space(opcode)

    def execute(threads, a, b, cache_policy=None):
        lanes = threads.lanes()
        data = threads.read_columns(as_list(b), lanes, dtype).view(np.uint8)
        if space == "shared":
            threads.shared.write(threads, lanes, threads.shared_addresses(a, lanes), data)
        else:
            access = threads.memory.access("write", threads, lanes, threads.global_addresses(a, lanes), data.shape[1])
            access.mark(threads.memory.bytes, data)

    return execute


def _turns(addresses):
    """Splits the indices of some addresses into turns, in none of which an address comes twice."""
    order = addresses.argsort(kind="stable")
    rank = np.arange(len(order)) - addresses[order].searchsorted(addresses[order])
    return np.split(order[rank.argsort(kind="stable")], np.bincount(rank).cumsum()[:-1])


def _atomic(opcode):
    kind, update = opcode.types[0], opcode.choose(_UPDATES)
    if update is None or _space(opcode) != "global":
        raise LookupError

    def execute(threads, d, a, b):
        lanes = threads.lanes()
        values = threads.read_columns(as_list(b), lanes, DTYPES[kind])
        access = threads.memory.access("atomic", threads, lanes, threads.global_addresses(a, lanes), values[0].nbytes)
        cells, old = threads.memory.bytes.view(values.dtype).reshape(-1, values.shape[1]), np.empty_like(values)
        for turn in _turns(access.rows):
            old[turn] = cells[access.rows[turn]]
            cells[access.rows[turn]] = encode(update(decode(old[turn], kind), decode(values[turn], kind)), kind)
        if d is not None:
            threads.write_columns(as_list(d), lanes, old)

    return execute if opcode.name == "atom" else lambda threads, a, b: execute(threads, None, a, b)


class _Copy(NamedTuple):
    """Bytes on their way to shared memory. They land as late as they may: at the wait that covers them."""

    lanes: np.ndarray
    group: np.ndarray  # how many groups each of those threads had committed before
    addresses: np.ndarray
    data: np.ndarray

    def part(self, chosen):
        return _Copy(*(field[chosen] for field in self))


def _start_copy(threads, destination, source, size, source_size=None):
    lanes, size = threads.index[threads.lanes()], literal(size)
    counts = np.full(len(lanes), size) if source_size is None else threads.read(source_size, U32)[lanes]
    if ((counts != 0) & (counts != size)).any():
        raise NotImplementedError("a partial copy")
    data, readers = np.zeros((len(lanes), size), np.uint8), lanes[counts != 0]
    access = threads.memory.access("read", threads, readers, threads.global_addresses(source, readers), size)
    data[counts != 0] = access.of(threads.memory.bytes)
    threads.copies.append(_Copy(lanes, threads.commits[lanes], threads.shared_addresses(destination, lanes), data))


def _commit(threads):
    threads.commits[threads.lanes()] += 1


def _wait(threads, still_pending):
    copies, threads.copies = threads.copies, []
    for copy in copies:
        due = copy.group < threads.commits[copy.lanes] - literal(still_pending)
        if threads.mask is not None:
            due &= threads.mask[copy.lanes]
        if due.any():
            landed = copy.part(due)
            threads.shared.write(threads, landed.lanes, landed.addresses, landed.data)
        if not due.all():
            threads.copies.append(copy.part(~due))


def _wait_for_all(threads):
    _commit(threads)
    _wait(threads, "0")


_COPIES = {
    "ca": _start_copy,
    "cg": _start_copy,
    "commit_group": _commit,
    "wait_group": _wait,
    "wait_all": _wait_for_all,
}
BUILDERS = {"ld": _load, "st": _store, "atom": _atomic, "red": _atomic, "cp": lambda op: _COPIES[op.modifiers[1]]}
