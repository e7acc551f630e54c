"""The tensors of one launch as a GPU's global memory. It checks bounds, alignment and races."""

import ctypes
from typing import NamedTuple

import numpy as np

from tests.gpusim.faults import Fault
from tests.gpusim.ptx import Instruction

BASE = 0x7F00_0000_0000  # an address that was cut to 32 bits lands far outside
PAGE, LINE = 4096, 128


class Access(NamedTuple):
    kind: str  # "read", "write" or "atomic"
    rows: np.ndarray  # addresses, in units of `size`
    size: int
    blocks: np.ndarray
    turns: np.ndarray  # the warp's number in its block, plus 32 for each barrier that the block has passed
    instruction: Instruction

    def of(self, table):
        """The entries of a table, with one for each byte of memory, that the access covers."""
        return table.reshape(-1, self.size).take(self.rows, 0)

    def mark(self, table, values):
        table.reshape(-1, self.size)[self.rows] = values


class GlobalMemory:
    """Holds a copy of each tensor's storage, with gaps between them. Only the tensors' own elements may be touched."""

    def __init__(self, tensors, count_lines=False):
        self._storages, end = {}, PAGE
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage.data_ptr() not in self._storages:
                data = np.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), np.uint8)
                start = end + storage.data_ptr() % 64  # as well aligned as Triton was told
                self._storages[storage.data_ptr()] = slice(start, start + len(data)), data
                end += (len(data) // PAGE + 3) * PAGE
        self.bytes, self._valid = np.zeros(end, np.uint8), np.zeros(end, bool)
        for span, data in self._storages.values():
            self.bytes[span] = data
        for tensor in tensors:
            if tensor.numel():
                size, first = tensor.element_size(), self._valid[self.address_of(tensor) - BASE :]
                strides, shape = zip(*sorted(zip((*tensor.stride(), 0), (*tensor.shape, 1), strict=True)), strict=True)
                strides = (*(stride * size for stride in reversed(strides)), 1)
                np.lib.stride_tricks.as_strided(first, (*reversed(shape), size), strides)[...] = True
        self._log = []
        self.lines = 0 if count_lines else None  # summed over warps and instructions

    def address_of(self, tensor):
        span, _ = self._storages[tensor.untyped_storage().data_ptr()]
        return BASE + span.start + tensor.storage_offset() * tensor.element_size()

    def access(self, kind, threads, lanes, addresses, size):
        """Checks and records an access of `size` bytes by each of some threads."""
        offsets = addresses - BASE
        if (offsets & (size - 1)).any():
            raise Fault(f"misaligned global {kind}")
        access = Access(kind, offsets // size, size, threads.block_id[lanes], threads.turn[lanes], threads.instruction)
        if offsets.view(np.uint64).max(initial=0) >= len(self.bytes) or not access.of(self._valid).all():
            raise Fault(f"global {kind} outside its tensors")
        self._log.append(access)
        if self.lines is not None:
            self.lines += len(np.unique(offsets // LINE << 20 | threads.index[lanes] // 32))
        return access

    def check_races(self):
        """An address that one block writes plainly is its own, and nobody reads what is being updated atomically.

        Within a block, a warp may read what another has written only after a barrier.
        """
        nobody, everybody = 0, -1
        owners = np.full(len(self.bytes), nobody, np.int32)
        for kind in ("atomic", "write"):
            for access in self._log:
                if access.kind == kind:
                    access.mark(owners, access.blocks[:, None] + 1 if kind == "write" else everybody)
        written_in = np.full(len(self.bytes), -1, np.int32)
        for access in self._log:
            found, turns = access.of(owners), access.turns[:, None]
            if (found == nobody).all():
                continue
            if ((found > 0) & (found != access.blocks[:, None] + 1)).any():
                raise Fault(f"one block touches what another writes, at {access.instruction}")
            if access.kind == "write":
                access.mark(written_in, turns)
            elif access.kind == "read":
                if (found == everybody).any():
                    raise Fault(f"a read of what is being updated atomically, at {access.instruction}")
                writers = access.of(written_in)
                if ((writers != turns) & (writers // 32 == turns // 32)).any():
                    raise Fault(f"no barrier between another warp's write and the read at {access.instruction}")

    def _touched(self, kinds):
        pages = np.zeros(len(self.bytes) // PAGE, bool)
        for access in self._log:
            if access.kind in kinds:
                pages[access.rows // (PAGE // access.size)] = True
        return [(s, data) for s, data in self._storages.values() if pages[s.start // PAGE : s.stop // PAGE + 1].any()]

    def write_back(self):
        for span, data in self._touched(("write", "atomic")):
            data[:] = self.bytes[span]

    def bytes_used(self):
        """The size of the tensors that were touched at all, each counted once."""
        return sum(np.count_nonzero(self._valid[span]) for span, _ in self._touched(("read", "write", "atomic")))
