"""PTX's types as NumPy's, and the floating formats that NumPy lacks."""

import numpy as np

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
U16, U32, U64, F32, BOOL = UNSIGNED[2], UNSIGNED[4], UNSIGNED[8], np.dtype("f4"), np.dtype(bool)
S32, S64 = np.dtype("i4"), np.dtype("i8")
DTYPES = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **dict.fromkeys(["s16x2", "u16x2", "f16x2", "bf16x2", "tf32"], U32),
    "bf16": U16,
    "f32x2": U64,
    "pred": BOOL,
}


def decode(bits, kind):
    """The numbers in registers of a PTX type. Half formats widen to fp32, and a packed pair gives two in a row."""
    kind = kind.removesuffix("x2")
    if kind == "bf16":
        return (bits.view(U16).astype(U32) << 16).view(F32)
    if kind == "tf32":  # tensor cores ignore the low bits
        return (bits.view(U32) & 0xFFFFE000).view(F32)
    values = bits.view(DTYPES[kind])
    return values.astype(F32) if kind == "f16" else values


def encode(values, kind):
    """The reverse of `decode`. It rounds to the nearest: ties to even, but for TF32 away from zero."""
    if kind.startswith("bf16"):
        bits = values.astype(F32).view(U32)
        values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(U16)
    elif kind == "tf32":
        values = np.where(np.isfinite(values), (values.view(U32) + 0x1000) & 0xFFFFE000, values.view(U32))
    else:
        values = values.astype(DTYPES[kind.removesuffix("x2")], copy=False)
    return values.view(DTYPES[kind])
