"""Parses the PTX of one kernel."""

import functools
import re
from typing import NamedTuple

from tests.gpusim.formats import DTYPES

SHARED_BASE = 1024  # where a block's dynamic shared memory starts

_STATEMENT = re.compile(r"[\s{}]*((?:[$\w]+:(?!:)[\s{}]*)*)(?:@(!?[%\w]+)\s+)?([^\s{}]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")


class Opcode(NamedTuple):
    """Such as `cvt.rn.f16.f32`. Its types are among its modifiers too."""

    name: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]

    def choose(self, table):
        """The entry for whichever modifier `table` has, or None."""
        return next((table[modifier] for modifier in self.modifiers if modifier in table), None)


class Instruction(NamedTuple):
    guard: str | None
    opcode: Opcode
    operands: list[str | list[str]]  # a list stands for registers in braces
    text: str
    source: str  # the file and line in Python

    def __str__(self):
        return f"{self.source}: {' '.join(self.text.split())[:100]}"


class Program(NamedTuple):
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]


@functools.cache
def _opcode(text):
    name, *modifiers = text.split(".")
    return Opcode(name, tuple(modifiers), tuple(modifier for modifier in modifiers if modifier in DTYPES))


@functools.lru_cache(64)
def parse(ptx):
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(?:[^"]*/)?([^"]+)"', ptx))
    head, body = ptx[ptx.index(".entry") :].split("{", 1)
    body = re.sub(r"//.*", "", body.partition("$L__func_end")[0])
    body = re.sub(r"(\.loc\s+\d+\s+\d+).*", r"\1;", body)
    code, labels, source = [], {}, ""
    for statement in body.split(";"):
        names, guard, opcode, rest = _STATEMENT.match(statement).groups()
        if names:
            labels |= dict.fromkeys(re.findall(r"[$\w]+", names), len(code))
        if opcode == ".loc":
            file, line = rest.split()
            source = f"{files.get(file, file)}:{line}"
        elif opcode and opcode[0] != ".":
            operands = [x[1:-1].split(",") if x[0] == "{" else x for x in _OPERAND.findall("".join(rest.split()))]
            code.append(Instruction(guard, _opcode(opcode), operands, opcode + rest, source))
    return Program(re.findall(r"\w+_param_\d+", head), code, labels)


@functools.cache
def literal(text):
    """An immediate operand's bits."""
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    return SHARED_BASE if text == "global_smem" else int(text.rstrip("U"), 0)


@functools.cache
def split_address(operand):
    """`[base+offset]` as its base and offset."""
    base, _, offset = operand[1:-1].partition("+")
    return base, literal(offset or "0")


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]
