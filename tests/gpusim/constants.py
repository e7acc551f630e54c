"""Constant propagation through machine code, for the few instructions that descriptors are built with.

The facts map a register's name, or a spill slot's offset, to its 32 bits.
"""

import functools
import re

WORD = 0xFFFFFFFF
_REGISTER = re.compile(r"(U?R)(\d+)")
_PREDICATE = re.compile(r"!?U?P\w")
_WRITES_NO_REGISTER = re.compile(r"ST|U?ISETP|FSETP|HSETP|DSETP|BAR|RED(?!UX)|LDGSTS|R2P|BRA|WARPSYNC")


def _look_up(a, b, c, table, *_):
    terms = ((a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) for k in range(8) if table >> k & 1)
    return sum(term & WORD for term in terms)


_FUNCTIONS = {
    **dict.fromkeys(["MOV", "R2UR", "S2UR", "S2R"], lambda a, *_: a),
    **dict.fromkeys(["IADD3", "IADD3.X", "VIADD"], lambda *terms: sum(terms)),
    **dict.fromkeys(
        ["IMAD", "IMAD.U32", "IMAD.MOV.U32", "IMAD.MOV", "IMAD.IADD", "IMAD.X", "IMAD.SHL.U32"],
        lambda a, b, c: a * b + c,
    ),
    "LEA": lambda a, b, shift: (a << shift) + b,
    "SHF.R.U32.HI": lambda low, shift, high: high >> min(shift, 32),
    "SHF.L.U32": lambda low, shift, high: low << min(shift, 32),
    "SGXT.U32": lambda a, bits: a & (1 << min(bits, 32)) - 1,
    "LOP3.LUT": _look_up,
}


@functools.cache
def registers_from(first, count):
    bank, number = _REGISTER.fullmatch(first).groups()
    return [f"{bank}{int(number) + k}" for k in range(count)]


@functools.cache
def width(opcode):
    """How many registers in a row an instruction writes."""
    if opcode.startswith("HGMMA"):
        return int(opcode.split("x")[1]) // 2
    if ".128" in opcode or opcode.endswith(".4"):
        return 4
    return 2 if re.search(r"\.64|\.WIDE|\.2$|^CS2R$|^D|^[FI]2[FI]\.[FSU]64", opcode) else 1


def split_operands(instruction):
    """The registers that an instruction writes, and its other operands but for predicates."""
    operands = [operand for operand in instruction.operands if not _PREDICATE.fullmatch(operand)]
    if operands and _REGISTER.fullmatch(operands[0]) and not _WRITES_NO_REGISTER.match(instruction.opcode):
        return registers_from(operands[0], width(instruction.opcode)), operands[1:]
    return [], operands


def _value(facts, operand, word=0):
    """The low or the high word of an operand, or None."""
    if operand in ("RZ", "URZ", "SRZ", "SR_CgaCtaId"):
        return 0
    if re.fullmatch(r"-?0x\w+", operand):
        return int(operand, 16) >> 32 * word
    if _REGISTER.fullmatch(operand):
        return facts.get(registers_from(operand, word + 1)[word])
    if operand[:1] in ("-", "~"):
        low, value = _value(facts, operand[1:]), _value(facts, operand[1:], word)
        if low is not None and value is not None:
            return -value if operand[0] == "-" and (word == 0 or low == 0) else ~value
    return None


def _results(facts, opcode, sources):
    if opcode not in _FUNCTIONS and opcode not in ("IADD3.64", "CS2R"):
        return []
    low = [_value(facts, operand) for operand in sources]
    if opcode == "IADD3.64":  # an unknown low word is taken to be a small address
        high = [_value(facts, operand, 1) for operand in sources]
        carry = sum((0x1000 if word is None else word) & WORD for word in low) >> 32
        return [None if None in low else sum(low), None if None in high else sum(high) + carry]
    if None in low:
        return []
    return [0, 0] if opcode == "CS2R" else [_FUNCTIONS[opcode](*low)]


def propagate(facts, instruction):
    opcode, (written, sources) = instruction.opcode, split_operands(instruction)
    if opcode.startswith(("STL", "LDL")) and (slot := re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", sources[0])):
        slots = [int(slot[1] or "0", 16) + 4 * k for k in range(width(opcode))]
        if opcode.startswith("STL"):
            written, values = slots, [_value(facts, sources[1], k) for k in range(len(slots))]
        else:
            values = [facts.get(offset) for offset in slots]
    else:
        values = _results(facts, opcode.removeprefix("U"), sources) if written else []
    for index, name in enumerate(written):
        value = values[index] if index < len(values) else None
        if value is None or (instruction.guard and facts.get(name) != value & WORD):
            facts.pop(name, None)
        else:
            facts[name] = value & WORD
