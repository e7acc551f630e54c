"""Executes a kernel's PTX in NumPy, with every thread of many blocks in lock step."""

import math
from typing import NamedTuple

import numpy as np
import torch

from tests.gpusim.faults import Fault, UnknownInstruction
from tests.gpusim.formats import BOOL
from tests.gpusim.global_memory import GlobalMemory
from tests.gpusim.instructions import semantics
from tests.gpusim.ptx import parse
from tests.gpusim.threads import Threads

THREADS_AT_ONCE = 8192
_JUMPS = {"bra", "ret", "exit"}
_COLLECTIVE = {"bar", "barrier", "shfl", "redux", "mma", "wgmma", "ldmatrix", "stmatrix"}
_FREE = {"mov", "cvta"}  # the assembler removes nearly all of these


class Counts(NamedTuple):
    """The work of a whole grid."""

    blocks: int
    instructions: float  # issued, one for each warp
    lines: float  # of global memory, 128 bytes each, that those instructions touch
    bytes_used: int  # of the tensors that the kernel touches, each counted once


def _next_place(waiting, code, blocks):
    """The earliest place where threads wait, but a collective instruction only once their whole block is there."""
    for place in sorted(waiting):
        arrived = waiting[place].reshape(blocks, -1)
        if code[place].opcode.name not in _COLLECTIVE or (arrived.all(1) == arrived.any(1)).all():
            return place
    return min(waiting)


def _execute(threads, instruction):
    threads.instruction, execute = instruction, semantics(instruction.opcode)
    if execute is None:
        raise UnknownInstruction(str(instruction))
    try:
        execute(threads, *instruction.operands)
    except Fault as fault:
        raise Fault(f"{fault}, at {instruction}") from None
    except Exception as error:
        raise UnknownInstruction(f"{instruction} ({error!r})") from error


def _run_blocks(program, threads):
    """Gives the number of instructions issued."""
    code, issued = program.code, 0
    waiting = {0: np.ones(threads.count, bool)}  # the threads at each place in the code

    def send(place, mask):
        if mask.any():
            waiting[place] = waiting.get(place, False) | mask

    while waiting:
        place = _next_place(waiting, code, threads.blocks)
        active = waiting.pop(place)
        unguarded, warps = None if active.all() else active, np.count_nonzero(active.reshape(-1, 32).any(1))
        while True:
            instruction, place = code[place], place + 1
            name, mask, count = instruction.opcode.name, unguarded, threads.count
            issued += 0 if name in _FREE else warps
            if instruction.guard:
                mask = active & threads.read(instruction.guard, BOOL)
                count = np.count_nonzero(mask)
                mask = None if count == threads.count else mask
            if name in _JUMPS:
                taken = active if mask is None else mask
                if name == "bra":
                    send(program.labels[instruction.operands[0]], taken)
                send(place, active & ~taken)
                break
            if count:
                threads.mask = mask
                _execute(threads, instruction)
            if waiting and (place in waiting or code[place].opcode.name in _COLLECTIVE):
                send(place, active)
                break
    threads.shared.barrier()
    return issued


def run(ptx, grid, block_size, shared_size, arguments, sample=None):
    """Runs a kernel. Each argument is a CPU tensor or a NumPy scalar.

    With `sample`, only that many blocks run, and the whole grid's `Counts` are estimated from them.
    """
    program, total = parse(ptx), math.prod(grid)
    memory = GlobalMemory([x for x in arguments if isinstance(x, torch.Tensor)], count_lines=sample is not None)
    values = [np.uint64(memory.address_of(x)) if isinstance(x, torch.Tensor) else x for x in arguments]
    parameters = {name: value.tobytes() for name, value in zip(program.parameters, values, strict=True)}
    blocks = np.random.default_rng(0).choice(total, sample, False) if sample and total > sample else np.arange(total)
    step, issued = THREADS_AT_ONCE // block_size, 0
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), step):
            threads = Threads(blocks[first : first + step], grid, block_size, shared_size, parameters, memory)
            issued += _run_blocks(program, threads)
    memory.write_back()
    if sample is None:
        memory.check_races()
        return None
    scale = total / max(len(blocks), 1)
    return Counts(total, issued * scale, memory.lines * scale, memory.bytes_used())
