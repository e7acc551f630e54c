"""Finds what a faulty assembler does to Hopper's machine code: unwritten uniform registers, and bad descriptors."""

import re

from tests.gpusim import constants, sass
from tests.gpusim.constants import registers_from, split_operands
from tests.gpusim.ptx import SHARED_BASE

# A descriptor's high word, for swizzles of 128, 64 and 32 bytes with the strides that Triton gives them.
_LAYOUTS = (0x40000040, 0x80000020, 0xC0000010)


def _descriptors(instruction):
    """The pairs of registers that describe a wgmma's operands: A's and B's, or with A in registers only B's."""
    if not (found := re.search(r"gdesc\[(UR\d+)\]", " ".join(instruction.operands))):
        return []
    registers = registers_from(found[1], 4)
    return [registers[:2], registers[2:]] if instruction.operands[1].startswith("gdesc") else [registers[2:]]


def _uniform_reads(instruction):
    read = {register for pair in _descriptors(instruction) for register in pair}
    for operand in split_operands(instruction)[1]:
        if "gdesc" not in operand:
            for prefix, register in re.findall(r"(desc\[)?(UR\d+)", operand):
                read.update(registers_from(register, 2 if prefix else 1))
    return read


def _note_writes(written, instruction):
    written.update((name, True) for name in split_operands(instruction)[0] if name[0] == "U")


def _unwritten_reads(blocks):
    for instruction, written in sass.follow(blocks, _note_writes):
        if unwritten := _uniform_reads(instruction) - written.keys():
            yield f"{instruction} reads unwritten {', '.join(sorted(unwritten))}"


def _bad_descriptors(blocks, shared_size):
    for instruction, known in sass.follow(blocks, constants.propagate):
        for low, high in _descriptors(instruction):
            if high not in known:
                yield f"{instruction} has a descriptor that cannot be proved right"
            elif known[high] not in _LAYOUTS:
                yield f"{instruction} has a descriptor of no known layout: {known[high]:#x}"
            elif low in known and not 0 <= (known[low] & 0x3FFF) * 16 - SHARED_BASE < shared_size:
                yield f"{instruction} has a descriptor outside shared memory: {known[low]:#x}"


def find_faults(listing, shared_size):
    blocks = sass.parse(listing)
    return [*_unwritten_reads(blocks), *_bad_descriptors(blocks, shared_size)]
