"""The state of some blocks' threads. A register is an array with an element for each thread."""

import numpy as np

from tests.gpusim.formats import BOOL, S64, U32, UNSIGNED
from tests.gpusim.ptx import literal, split_address
from tests.gpusim.shared_memory import SharedMemory

JUNK = 0xDEADBEEF7FF7DEAD  # in a register that was never written
EVERY = slice(None)


class Threads:
    def __init__(self, block_ids, grid, block_size, shared_size, parameters, memory):
        self.blocks, self.count = len(block_ids), len(block_ids) * block_size
        self.parameters, self.memory, self.shared = parameters, memory, SharedMemory(self.blocks, shared_size)
        self.index = np.arange(self.count)
        self.block, tid = np.divmod(self.index, block_size)
        self.block_id, self.lane, self.warp_bit = block_ids[self.block], tid % 32, (1 << tid // 32).astype(U32)
        self.turn = tid // 32  # see `global_memory.Access`
        special = {"%tid.x": tid, "%tid.y": 0, "%tid.z": 0, "%ntid.x": block_size, "%laneid": self.lane}
        for axis, size, place in zip("xyz", grid, np.unravel_index(self.block_id, grid, "F"), strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": size}
        self._registers = {name: np.broadcast_to(value, self.count).astype(U32) for name, value in special.items()}
        self._constants = {}
        self.instruction = None
        self.mask = None  # the threads that execute the instruction, unless all do
        self.copies, self.commits = [], np.zeros(self.count, int)  # of `cp.async`

    def lanes(self):
        """An index of the threads that execute the instruction."""
        return EVERY if self.mask is None else self.mask.nonzero()[0]

    def read(self, operand, dtype):
        value = self._registers.get(operand)
        if value is None:
            return ~self.read(operand[1:], BOOL) if operand[0] == "!" else self._constant(operand, dtype)
        if value.dtype is dtype:
            return value
        if value.itemsize != dtype.itemsize:
            value = value.view(UNSIGNED[value.itemsize]).astype(UNSIGNED[dtype.itemsize])
        return value.view(dtype)

    def _constant(self, operand, dtype):
        if (key := (operand, dtype)) not in self._constants:
            bits = JUNK if operand.startswith(("%r", "%f", "%p")) else literal(operand)
            bits = bits != 0 if dtype is BOOL else bits % (1 << 8 * dtype.itemsize)
            self._constants[key] = np.full(self.count, bits, UNSIGNED[dtype.itemsize]).view(dtype)
        return self._constants[key]

    def write(self, register, value):
        if self.mask is not None:
            before = self.read(register if register in self._registers else "%r", value.dtype)
            value = np.where(self.mask, value, before)
        self._registers[register] = value

    def write_extended(self, register, value):
        """For `ld` and `cvt`, whose destination may be wider than their type."""
        size = 8 if register.startswith(("%rd", "%fd")) else 2 if register.startswith("%rs") else 4
        if register[0] == "%" and value.itemsize < size:
            value = (value if value.dtype.kind == "i" else value.view(UNSIGNED[value.itemsize])).astype(UNSIGNED[size])
        self.write(register, value)

    def write_columns(self, registers, lanes, rows):
        """Gives each of the threads in `lanes` a row of values, one for each register."""
        columns = np.zeros((len(registers), self.count), rows.dtype)
        columns[:, lanes] = rows.T
        for register, column in zip(registers, columns, strict=True):
            self.write_extended(register, column)

    def read_columns(self, registers, lanes, dtype):
        rows = np.empty((self.count, len(registers)), dtype)
        for column, register in enumerate(registers):
            rows[:, column] = self.read(register, dtype)
        return rows[lanes]

    def global_addresses(self, operand, lanes):
        base, offset = split_address(operand)
        return self.read(base, S64)[lanes] + offset

    def shared_addresses(self, operand, lanes):
        base, offset = split_address(operand)
        return (self.read(base, U32)[lanes] + np.uint32(offset % 2**32)).astype(S64)
