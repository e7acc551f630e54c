"""What each instruction does.

A module's `BUILDERS` maps an opcode's name to a function of the whole opcode. That gives `execute(threads, *operands)`,
or raises LookupError for a form that it lacks. The operands are named as in the PTX manual: d is the destination.
"""

import functools

from tests.gpusim.instructions import arithmetic, bits, conversions, tensor_cores, transfers, warps

_BUILDERS = {
    name: builder
    for module in (arithmetic, bits, conversions, tensor_cores, transfers, warps)
    for name, builder in module.BUILDERS.items()
}


@functools.cache
def semantics(opcode):
    """`execute` for an opcode, or None if it is unknown."""
    try:
        return _BUILDERS[opcode.name](opcode)
    except LookupError:
        return None
