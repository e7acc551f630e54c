"""The shared memory of some blocks. It checks bounds, alignment, and that barriers keep warps apart."""

from typing import NamedTuple

import numpy as np

from tests.gpusim.faults import Fault
from tests.gpusim.ptx import SHARED_BASE, Instruction


class Access(NamedTuple):
    writes: bool
    offsets: np.ndarray
    size: int
    warps: np.ndarray  # a bit for each warp that takes part
    span: range  # of the bytes that it touches within a block
    instruction: Instruction

    def part(self, chosen):
        return self._replace(offsets=self.offsets[chosen], warps=self.warps[chosen])


class SharedMemory:
    def __init__(self, blocks, size):
        self._size, self._pitch = size, size // 16 * 16 + 16
        self._bytes = np.full(blocks * self._pitch, 0xFF, np.uint8)  # NaN in every floating format
        self._since_barrier = []

    def _rows(self, writes, threads, lanes, addresses, size, warps):
        offsets, kind = addresses - SHARED_BASE, "write" if writes else "read"
        span = range(offsets.min(), offsets.max() + size)
        if (offsets & (size - 1)).any():
            raise Fault(f"misaligned shared {kind}")
        if span.start < 0 or span.stop > self._size:
            raise Fault(f"shared {kind} outside the block's {self._size} bytes: {span.start} to {span.stop}")
        offsets += threads.block[lanes] * self._pitch
        self._since_barrier.append(Access(writes, offsets, size, warps[lanes], span, threads.instruction))
        return offsets // size

    def read(self, threads, lanes, addresses, size, warps=None):
        """A row of bytes for each address. `warps` says on whose behalf each thread reads, if not its own warp's."""
        rows = self._rows(False, threads, lanes, addresses, size, threads.warp_bit if warps is None else warps)
        return self._bytes.reshape(-1, size).take(rows, 0)

    def write(self, threads, lanes, addresses, data):
        size = data.shape[1]
        rows = self._rows(True, threads, lanes, addresses, size, threads.warp_bit)
        self._bytes.view(f"V{size}")[rows] = data.view(f"V{size}")[:, 0]

    def barrier(self, blocks=None):
        """Checks what some blocks, or all, did since their last barrier."""
        ended, self._since_barrier = self._since_barrier, []
        if blocks is not None:
            chosen = [blocks[access.offsets // self._pitch] for access in ended]
            self._since_barrier = [a.part(~mask) for a, mask in zip(ended, chosen, strict=True) if not mask.all()]
            ended = [a.part(mask) for a, mask in zip(ended, chosen, strict=True) if mask.any()]
        covered = np.zeros((2, self._pitch), bool)
        for access in ended:
            covered[int(access.writes), access.span.start : access.span.stop] = True
        if (both := covered.all(0)).any():  # seldom: most stretches between barriers only read, or only write
            self._check_races([access for access in ended if both[access.span.start : access.span.stop].any()])

    def _check_races(self, accesses):
        unit = min(access.size for access in accesses)
        readers, writers = np.zeros((2, len(self._bytes) // unit), np.uint32)
        for access in accesses:
            cells = (access.offsets[:, None] // unit + np.arange(access.size // unit)).ravel()
            warps = access.warps.repeat(access.size // unit)
            if access.writes and (readers[cells] & ~warps).any():
                raise Fault(f"no barrier between another warp's read and the write at {access.instruction}")
            if not access.writes and ((writers[cells] != 0) & (writers[cells] & warps == 0)).any():
                raise Fault(f"no barrier between another warp's write and the read at {access.instruction}")
            np.bitwise_or.at(writers if access.writes else readers, cells, warps)
