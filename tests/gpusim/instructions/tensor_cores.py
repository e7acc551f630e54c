"""Matrix instructions: `ldmatrix`, `stmatrix`, `mma.sync`, and Hopper's `wgmma`, which here completes at once."""

import re

import numpy as np

from tests.gpusim.formats import BOOL, DTYPES, F32, U16, U32, U64, decode
from tests.gpusim.instructions.warps import nothing
from tests.gpusim.ptx import as_list, literal

WARPGROUP = 128
CHUNK = 16  # bytes that stay together in every layout of shared memory


def _row_givers(threads, matrices):
    """The threads whose addresses are those of the 8×8 matrices' rows."""
    lanes = threads.index[threads.lanes()]
    return lanes[threads.lane[lanes] < 8 * matrices]


def _oriented(opcode, data, matrices):
    """Rows of 8×8 matrices as warps × matrices × 32 pairs, transposed if the opcode says so."""
    data = data.view(U16).reshape(-1, matrices, 8, 8)
    return np.ascontiguousarray(data.swapaxes(2, 3) if "trans" in opcode.modifiers else data).view(U32)


def _load_matrices(opcode):
    def execute(threads, d, a):
        d = as_list(d)
        givers = _row_givers(threads, len(d))
        rows = threads.shared.read(threads, givers, threads.shared_addresses(a, givers), CHUNK)
        pairs = _oriented(opcode, rows, len(d)).reshape(-1, len(d), 32)
        threads.write_columns(d, threads.lanes(), pairs.swapaxes(1, 2).reshape(-1, len(d)))

    return execute


def _store_matrices(opcode):
    def execute(threads, a, b):
        b = as_list(b)
        pairs = threads.read_columns(b, threads.lanes(), U32).reshape(-1, 32, len(b))
        rows = _oriented(opcode, np.ascontiguousarray(pairs.swapaxes(1, 2)), len(b)).view(np.uint8)
        givers = _row_givers(threads, len(b))
        threads.shared.write(threads, givers, threads.shared_addresses(a, givers), rows.reshape(-1, CHUNK))

    return execute


def _fragment(threads, registers, kind, rows):
    """warps × rows × depth. Each register holds a tile of 8 rows, and the tiles go down before they go across."""
    tiles = decode(np.array([threads.read(register, U32) for register in registers]), kind)
    warps = threads.count // 32
    return (
        tiles.reshape(len(registers) * 8 // rows, rows // 8, warps, 8, -1)
        .transpose(2, 1, 3, 0, 4)
        .reshape(warps, rows, -1)
    )


def _accumulate(threads, d, product, c, keep=None):
    """d = product + c, where the product is warps × 16 × columns."""
    product = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(d), -1)
    addends = np.array([threads.read(register, F32) for register in c])
    for register, total in zip(d, product + (addends if keep is None else np.where(keep, addends, 0)), strict=True):
        threads.write(register, total)


def _operand_kind(opcode):
    accumulator, kind = opcode.types[:2]
    if accumulator != "f32" or kind not in ("f16", "bf16", "tf32"):
        raise LookupError
    return kind


def _mma(opcode):
    kind = _operand_kind(opcode)

    def execute(threads, d, a, b, c):
        _accumulate(threads, d, _fragment(threads, a, kind, 16) @ _fragment(threads, b, kind, 8).swapaxes(1, 2), c)

    return execute


def _described(threads, register, rows, depth, kind, transposed):
    """The warpgroups × rows × depth matrix that a descriptor names, in one of the PTX manual's canonical layouts."""
    live = slice(None) if threads.mask is None else threads.mask[::WARPGROUP]
    leaders = threads.index[::WARPGROUP][live]
    descriptor, size = threads.read(register, U64)[leaders, None, None], DTYPES[kind].itemsize
    start, leading, stride = ((descriptor >> shift & 0x3FFF).astype(np.int64) * CHUNK for shift in (0, 16, 32))
    swizzle = (CHUNK, 128, 64, 32)[int(descriptor.flat[0]) >> 62]  # bytes
    lines, length = (depth, rows) if transposed else (rows, depth)
    line, byte = np.arange(lines)[:, None], np.arange(0, length * size, CHUNK)
    across, down = (stride, leading) if transposed and swizzle == CHUNK else (leading, stride)
    addresses = start + line % 8 * swizzle + line // 8 * down + byte % swizzle + byte // swizzle * across
    addresses ^= (addresses >> 7 & swizzle // CHUNK - 1) << 4
    lanes = leaders.repeat(addresses[0].size)
    data = threads.shared.read(threads, lanes, addresses.ravel(), CHUNK, warps=threads.warp_bit * 0b1111)
    matrices = np.zeros((threads.count // WARPGROUP, lines, length), F32)
    matrices[live] = decode(data, kind).reshape(-1, lines, length)
    return matrices.swapaxes(1, 2) if transposed else matrices


def _wgmma(opcode):
    if opcode.modifiers[0] != "mma_async":
        return nothing
    kind = _operand_kind(opcode)
    columns, depth = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", opcode.modifiers[3]).groups())

    def execute(threads, d, a, b, keep, scale_a, scale_b, *transposes):
        *_, transpose_a, transpose_b = 0, 0, *map(literal, transposes)
        if isinstance(a, list):
            left = _fragment(threads, a, kind, 16).reshape(-1, 64, depth)
        else:
            left = _described(threads, a, 64, depth, kind, transpose_a)
        product = left @ _described(threads, b, columns, depth, kind, transpose_b).swapaxes(1, 2)
        product *= literal(scale_a) * literal(scale_b)
        _accumulate(threads, d, product.reshape(-1, 16, columns), d, threads.read(keep, BOOL))

    return execute


BUILDERS = {"ldmatrix": _load_matrices, "stmatrix": _store_matrices, "mma": _mma, "wgmma": _wgmma}
