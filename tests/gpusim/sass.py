"""Parses a kernel's machine code, as nvdisasm prints it, and follows facts along its paths."""

import re
from typing import NamedTuple

_LABEL = re.compile(r"\s*([.$\w]+):")
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w+)\s+)?([\w.]+)\s*(.*?)\s*;")


class Instruction(NamedTuple):
    address: str
    guard: str | None
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.address}: {self.opcode} {', '.join(self.operands)}"


class Block(NamedTuple):
    """Instructions that run one after another."""

    code: list[Instruction]
    successors: list[int]


def parse(listing):
    blocks, labels = [Block([], [])], {}
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(blocks)
            blocks.append(Block([], []))
        elif found := _INSTRUCTION.search(line):
            address, guard, opcode, operands = found.groups()
            operands = [operand.strip() for operand in operands.replace(".reuse", "").split(",")]
            blocks[-1].code.append(Instruction(address, guard, opcode, operands))
            if opcode.startswith(("BRA", "CALL", "EXIT", "RET")):
                blocks.append(Block([], []))
    for index, block in enumerate(blocks[:-1]):
        last = block.code[-1] if block.code else Instruction("", None, "NOP", [""])
        if last.opcode.startswith(("BRA", "CALL")):
            block.successors.extend(labels[name] for name in re.findall(r"`\(([^)]+)\)", str(last)) if name in labels)
        conditional = last.guard or re.match(r"!?U?P\d|~?UR", last.operands[0])
        if conditional or not last.opcode.startswith(("BRA", "EXIT", "RET")):
            block.successors.append(index + 1)
    return blocks


def follow(blocks, step):
    """Yields each instruction that can be reached, with the facts that hold on every path to it.

    The facts are a dictionary, which `step(facts, instruction)` brings up to date in place.
    """
    on_entry, pending = {0: {}}, {0}
    while pending:
        index = min(pending)
        pending.remove(index)
        facts = dict(on_entry[index])
        for instruction in blocks[index].code:
            step(facts, instruction)
        for successor in blocks[index].successors:
            agreed = dict(facts.items() & on_entry.get(successor, facts).items())
            if agreed != on_entry.get(successor):
                on_entry[successor] = agreed
                pending.add(successor)
    for index, facts in sorted(on_entry.items()):
        for instruction in blocks[index].code:
            yield instruction, facts
            step(facts, instruction)
