"""Single instructions against values worked out from the PTX manual, and compiled kernels against torch."""

import pytest
import torch
import triton
import triton.language as tl

from tests.gpusim import emulate
from tests.gpusim.snippets import run_snippet

ONE, NAN, TINY = "0f3F800000", "0f7FC00000", "0f30800000"  # the last is 2⁻³⁰
ANSWERS = {
    "div.s32 %r1, -7, 2": -3,
    "rem.s32 %r1, -7, 2": -1,
    "div.u32 %r1, -7, 2": 0x7FFFFFFC,
    "mul.hi.u32 %r1, -1, -1": 0xFFFFFFFE,
    "mul.hi.s32 %r1, -2, 3": -1,
    "mad.lo.s32 %r1, 0x10000, 0x10001, 5": 0x10005,
    "mul.wide.s16 %r1, -300, 300": -90000,
    "mul.hi.u64 %rd1, -1, 7; cvt.u32.u64 %r1, %rd1": 6,
    "min.u32 %r1, -1, 2": 2,
    "min.relu.s32 %r1, -1, 2": 0,
    "add.s16x2 %r1, 0x0001FFFF, 0x00010001": 0x00020000,
    "shl.b32 %r1, 1, 32": 0,
    "shl.b32 %r1, 1, 257": 0,
    "shr.s32 %r1, -8, 40": -1,
    "shr.u32 %r1, -8, 28": 15,
    "shf.l.wrap.b32 %r1, 0xAB000000, 0x00000012, 40": 0x12AB,
    "shf.r.clamp.b32 %r1, 1, 2, 40": 2,
    "bfe.u32 %r1, 0xABCD, 4, 8": 0xBC,
    "bfe.s32 %r1, 0xABCD, 4, 8": 0xBC - 256,
    "bfe.s32 %r1, 0x80000000, 28, 8": -8,
    "bfi.b32 %r1, 0xFF12, 0xABCD, 4, 8": 0xA12D,
    "popc.b64 %r1, -2": 63,
    "prmt.b32 %r1, 0x33221100, 0x77668544, 0x0D72": 0x00FF7722,
    "mov.b32 %r1, {0x1111, 0x2222}": 0x22221111,
    "mov.b64 {_, %r1}, 0x500000004": 5,
    "cvt.s32.s8 %r1, 0x180": -128,
    "cvt.rzi.s32.f32 %r1, 0fC0200000": -2,
    "cvt.rmi.s32.f32 %r1, 0fC0200000": -3,
    "cvt.rni.s32.f32 %r1, 0f40200000": 2,
    "cvt.rzi.s32.f32 %r1, 0f7F800000": 2**31 - 1,
    f"cvt.rzi.s32.f32 %r1, {NAN}": 0,
    "cvt.sat.f32.f32 %r1, 0f40200000": 0x3F800000,
    "cvt.rn.f32.s32 %r1, 16777217": 0x4B800000,
    "cvt.rn.bf16x2.f32 %r1, 0f3F808000, 0f3F818000": 0x3F803F82,  # two ties, each to the even side
    "cvt.rn.f16x2.f32 %r1, 0f477FF000, 0fC0000000": 0x7C00C000,  # 65520 overflows
    "cvt.f32.bf16 %r1, 0x3F81": 0x3F810000,
    "cvt.rna.tf32.f32 %r1, 0f3F801000": 0x3F802000,
    "fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002": 0x28800000,  # 2⁻⁴⁶, which two roundings would lose
    f"add.rp.f32 %r1, {ONE}, {TINY}": 0x3F800001,
    f"sub.rm.f32 %r1, {ONE}, {TINY}": 0x3F7FFFFF,
    f"sub.rz.f32 %r1, {TINY}, {ONE}": 0xBF7FFFFF,
    "mul.f16x2 %r1, 0x40003C00, 0x4200C000": 0x4600C000,
    "fma.rn.bf16x2 %r1, 0x40003F80, 0x40404040, 0x3F803F80": 0x40E04080,
    f"max.f32 %r1, {NAN}, {ONE}": 0x3F800000,
    f"max.NaN.f32 %r1, {NAN}, {ONE}; setp.nan.f32 %p1, %r1, {ONE}; selp.b32 %r1, 1, 0, %p1": 1,
    f"copysign.f32 %r1, 0f80000000, {ONE}": 0xBF800000,
    f"setp.ne.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 1, 0, %p1": 0,
    f"setp.ltu.f32 %p1, {NAN}, {ONE}; selp.b32 %r1, 1, 0, %p1": 1,
    "setp.lt.f16x2 %p1|%p2, 0x40003C00, 0x3C004000; selp.b32 %r1, 1, 0, %p1; @%p2 mov.b32 %r1, 2": 1,
    "mov.b32 %r1, 3; setp.lt.u32 %p1, -1, 0; @%p1 mov.b32 %r1, 4": 3,
    "st.shared.b8 [%r_shared], 0xFE; ld.shared.s8 %r1, [%r_shared]": -2,
}
BY_THREAD = {
    "shfl.sync.bfly.b32 %r1, %r_thread, 5, 31, -1": lambda t: t ^ 5,
    "shfl.sync.idx.b32 %r1, %r_thread, 3, 0x181F, -1": lambda t: t // 8 * 8 + 3,
    "shfl.sync.up.b32 %r1, %r_thread, 2, 0, -1": lambda t: t - 2 if t % 32 >= 2 else t,
    "shfl.sync.down.b32 %r1, %r_thread, 2, 31, -1": lambda t: t + 2 if t % 32 < 30 else t,
    "redux.sync.add.s32 %r1, %r_thread, -1": lambda t: 496 if t < 32 else 1520,
    "mov.b32 %r1, 0; AGAIN: add.s32 %r1, %r1, 3; setp.lt.s32 %p1, %r1, %r_thread; @%p1 bra AGAIN": (
        lambda t: max(3, -(-t // 3) * 3)
    ),
    "atom.global.add.u32 %r1, [%rd_data], 2": lambda t: 2 * t,
    # The second copy has not landed, so the word is still the first one's.
    "st.global.b32 [%rd_own], %r_thread; cp.async.ca.shared.global [%r_shared], [%rd_own], 4; cp.async.commit_group;"
    "cp.async.ca.shared.global [%r_shared], [%rd_own], 4, 0; cp.async.commit_group; cp.async.wait_group 1;"
    "ld.shared.b32 %r1, [%r_shared]": lambda t: t,
}


def results_of(code):
    data = torch.zeros(64, dtype=torch.uint32)
    run_snippet(f"{code}; st.global.b32 [%rd_own], %r1;", data)
    return data.tolist()


def test_instructions():
    assert {code: results_of(code)[0] for code in ANSWERS} == {code: x % 2**32 for code, x in ANSWERS.items()}


def test_instructions_that_differ_between_threads():
    for code, expected in BY_THREAD.items():
        assert results_of(code) == [expected(thread) for thread in range(64)], code


@triton.jit
def _product(a, b, result, a_strides, b_strides, depth):
    side, step = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + side[:, None] * a_strides[0] + (start + step)[None, :] * a_strides[1])
        right = tl.load(b + (start + step)[:, None] * b_strides[0] + side[None, :] * b_strides[1])
        total = tl.dot(left, right, total)
    tl.store(result + side[:, None] * 64 + side[None, :], total)


@pytest.mark.parametrize(("target", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma")])
@pytest.mark.parametrize(
    ("dtype", "transposed"), [(torch.float16, False), (torch.bfloat16, True), (torch.float32, False)]
)
def test_pipelined_matrix_products(target, instruction, dtype, transposed):
    a, b = torch.randint(-8, 9, (2, 64, 160)).to(dtype)  # exact in every dtype
    a, b = (a.T.contiguous().T, b.T.contiguous()) if transposed else (a, b.T)
    result = torch.empty(64, 64)
    with emulate(target) as launches:
        _product[(1,)](a, b, result, a.stride(), b.stride(), 160)
    assert torch.equal(result, a.float() @ b.float())
    assert all(text in launches[0].binary.ptx for text in (instruction, "cp.async"))


@triton.jit
def _scan_softmax(x, result, totals):
    row = tl.program_id(0) + tl.num_programs(0) * tl.program_id(1)
    column = tl.arange(0, 256)
    values = tl.load(x + row * 200 + column, column < 200, -float("inf"))
    weights = tl.exp(values - tl.max(values))
    weights /= tl.sum(weights)
    tl.store(result + row * 200 + column, tl.cumsum(weights, 0), column < 200)
    tl.atomic_add(totals + column % 5, weights)


def test_reductions_scans_and_atomics():
    x, result, totals = torch.randn(70, 200), torch.empty(70, 200), torch.zeros(5)
    with emulate():
        _scan_softmax[(10, 7)](x, result, totals)
    torch.testing.assert_close(result, x.softmax(1).cumsum(1))
    torch.testing.assert_close(totals, x.softmax(1).view(-1, 5).sum(0), rtol=1e-5, atol=0)
