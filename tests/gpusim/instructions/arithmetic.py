"""Arithmetic and comparisons. Approximate instructions are exact here, and subnormal numbers are never flushed."""

import functools

import numpy as np

from tests.gpusim.formats import BOOL, DTYPES, F32, decode, encode

_COMMON = {"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs}
_FLOATING = _COMMON | {
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "min": lambda *values: functools.reduce(np.fmin, values),
    "max": lambda *values: functools.reduce(np.fmax, values),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": lambda a: 1 / a,
    "tanh": np.tanh,
    "copysign": lambda sign, a: np.copysign(a, sign),
}
_KEEPING_NAN = {
    "min": lambda *values: functools.reduce(np.minimum, values),
    "max": lambda *values: functools.reduce(np.maximum, values),
}
_INTEGER = _COMMON | {
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal},
}
_WRONG_WAY = {"rm": np.greater, "rp": np.less, "rz": lambda rounded, exact: np.abs(rounded) > np.abs(exact)}
_TOWARD = {"rm": -np.inf, "rp": np.inf, "rz": 0}


def require_known(opcode, modifiers):
    if unknown := set(opcode.modifiers) - {*opcode.types, *modifiers}:
        raise LookupError(unknown)


def round_directed(exact, opcode):
    """fp64 as fp32, rounded down, up or toward zero."""
    rounded = exact.astype(F32)
    stepped = np.nextafter(rounded, np.float32(opcode.choose(_TOWARD)))
    return np.where(opcode.choose(_WRONG_WAY)(rounded, exact), stepped, rounded)


def _floating_function(opcode):
    directed = _TOWARD if opcode.types == ("f32",) else ()
    require_known(opcode, ["rn", "ftz", "approx", "full", "NaN", *directed])
    function = (_KEEPING_NAN if "NaN" in opcode.modifiers else _FLOATING)[opcode.name]
    if opcode.choose(_WRONG_WAY):
        return lambda *values: round_directed(function(*(x.astype(np.float64) for x in values)), opcode)
    return function


def _integer_function(opcode):
    require_known(opcode, ["lo", "relu"])
    function = _INTEGER[opcode.name]
    return (lambda *values: np.maximum(function(*values), 0)) if "relu" in opcode.modifiers else function


def _long_product(opcode):
    """`mul` and `mad` that keep the whole product, or its high half."""
    dtype = DTYPES[opcode.types[0]]
    wide = object if dtype.itemsize == 8 else np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")

    def execute(threads, d, a, b, c=None):
        product = threads.read(a, dtype).astype(wide) * threads.read(b, dtype).astype(wide)
        if "hi" in opcode.modifiers:
            product = (product >> 8 * dtype.itemsize).astype(dtype)
        threads.write(d, product if c is None else product + threads.read(c, product.dtype))

    return execute


def _elementwise(opcode):
    if {"hi", "wide"} & set(opcode.modifiers):
        return _long_product(opcode)
    kind = opcode.types[-1]
    dtype, function = DTYPES[kind], _floating_function(opcode) if "f" in kind else _integer_function(opcode)

    def execute(threads, d, *sources):
        threads.write(d, function(*[threads.read(a, dtype) for a in sources]).astype(dtype, copy=False))

    def execute_encoded(threads, d, *sources):
        threads.write(d, encode(function(*[decode(threads.read(a, dtype), kind) for a in sources]), kind))

    return execute_encoded if kind.endswith(("f16", "x2")) else execute


def _setp(opcode):
    kind, relation = opcode.types[0], opcode.modifiers[0]
    compare = None if relation in ("nan", "num") else _COMPARISONS[relation[:2]]
    combine = opcode.choose(_INTEGER)

    def execute(threads, d, a, b, c=None):
        a, b = (decode(threads.read(x, DTYPES[kind]), kind) for x in (a, b))
        holds = compare(a, b) if compare else relation == "num"
        if "f" in kind:
            holds = np.where(np.isnan(a) | np.isnan(b), relation == "nan" or relation[2:] == "u", holds)
        results = (holds[::2], holds[1::2]) if kind.endswith("x2") else (holds, ~holds)
        for register, result in zip(d.split("|"), results, strict=False):
            threads.write(register, result if c is None else combine(result, threads.read(c, BOOL)))

    return execute


def _selp(opcode):
    dtype = DTYPES[opcode.types[0]]

    def execute(threads, d, a, b, c):
        threads.write(d, np.where(threads.read(c, BOOL), threads.read(a, dtype), threads.read(b, dtype)))

    return execute


BUILDERS = dict.fromkeys([*_FLOATING, *_INTEGER], _elementwise) | {"setp": _setp, "selp": _selp}
