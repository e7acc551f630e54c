"""Planted faults, each beside the nearest code that is sound."""

import pytest
import torch
import triton
import triton.language as tl

from tests.gpusim import Fault, UnknownInstruction, emulate
from tests.gpusim.snippets import run_snippet

OTHER_WARP = "xor.b32 %r_other, %r_shared, 128; xor.b32 %r1, %r_thread, 32; mad.wide.u32 %rd_other, %r1, 4, %rd_data;"
WRITE, READ = "st.shared.b32 [%r_shared], 1;", "ld.shared.b32 %r1, [%r_other];"
BARRIER = "bar.sync 0;"
# The message, the code with a gap, what makes it faulty, and what makes it sound.
PLANTED = {
    "global-read-past-the-end": ("read outside", "ld.global.b32 %r1, [%rd_own+{}];", 4, 0),
    "global-write-before-the-start": ("write outside", "st.global.b32 [%rd_own+{}], 1;", -4, 0),
    "global-address-cut-short": ("read outside", "and.b64 %rd1, %rd_own, {}; ld.global.b8 %r1, [%rd1];", 2**32 - 1, -1),
    "atomic-past-the-end": ("atomic outside", "red.global.add.u32 [%rd_own+{}], 1;", 4, 0),
    "copy-past-the-end": ("read outside", "cp.async.ca.shared.global [%r_shared], [%rd_own+{}], 4;", 4, 0),
    "misaligned-vector": ("misaligned global", "ld.global.v2.b32 {{%r1, %r2}}, [%rd_data+{}];", 4, 8),
    "shared-past-the-end": ("shared write outside", "st.shared.b32 [%r_shared+{}], 1;", 4, 0),
    "shared-before-the-start": ("shared read outside", "ld.shared.b32 %r1, [%r_shared+{}];", -4, 0),
    "misaligned-shared": ("misaligned shared", "ld.shared.b16 %rs1, [%r_shared+{}];", 1, 2),
    "read-after-write": ("another warp's write", WRITE + "{}" + READ, "", BARRIER),
    "write-after-read": ("another warp's read", READ + "{}" + WRITE, "", BARRIER),
    "warp-barrier-is-not-enough": ("another warp's write", WRITE + "{}" + READ, "bar.warp.sync -1;", BARRIER),
    "copy-lands-after-the-barrier": (
        "another warp's write",
        "cp.async.ca.shared.global [%r_shared], [%rd_own], 4; cp.async.commit_group; {}" + READ,
        BARRIER + "cp.async.wait_group 0;",
        "cp.async.wait_group 0;" + BARRIER,
    ),
    "global-read-after-write": (
        "another warp's write",
        "st.global.b32 [%rd_own], 1; {} ld.global.b32 %r1, [%rd_other];",
        "",
        BARRIER,
    ),
    "divergent-barrier": ("only some threads", "setp.lt.u32 %p1, %r_thread, {}; @%p1 bra END; bar.sync 0; END:", 32, 0),
}
FIRST_BLOCK = "setp.eq.u32 %p1, %r_block, 0;"
BETWEEN_BLOCKS = {
    "two-writers": ("what another writes", "{} st.global.b32 [%rd_own], 1;", "", "@%p1"),
    "reader-and-writer": (
        "what another writes",
        "@%p1 st.global.b8 [%rd_own+3], 1; ld.global.{} %r1, [%rd_own];",
        "b32",
        "b16",
    ),
    "atomic-and-writer": (
        "what another writes",
        "{} st.global.b32 [%rd_own], 1; red.global.add.u32 [%rd_own], 1;",
        "@%p1",
        "setp.eq.u32 %p2, 0, 1; @%p2",
    ),
    "atomic-and-reader": (
        "updated atomically",
        "red.global.add.u32 [%rd_data], 1; ld.global.b32 %r1, [%rd_data+{}];",
        0,
        4,
    ),
    "one-block-skips-a-barrier": ("another warp's write", WRITE + "{} bar.sync 0;" + READ, "@%p1", ""),
}


@pytest.mark.parametrize("name", PLANTED | BETWEEN_BLOCKS)
def test_planted_in_ptx(name):
    message, code, faulty, sound = (PLANTED | BETWEEN_BLOCKS)[name]
    data, blocks = torch.zeros(64, dtype=torch.int32), 1 if name in PLANTED else 2
    run_snippet(OTHER_WARP + FIRST_BLOCK + code.format(sound), data, blocks)
    with pytest.raises(Fault, match=message):
        run_snippet(OTHER_WARP + FIRST_BLOCK + code.format(faulty), data, blocks)


def test_the_gaps_of_a_view_are_outside():
    with pytest.raises(Fault, match="outside"):
        run_snippet("ld.global.b32 %r1, [%rd_own];", torch.zeros(128)[::2])


def test_a_race_between_blocks_that_do_not_run_together():
    code = "rem.u32 %r1, %r_block, 299; setp.eq.u32 %p1, %r1, 0; @%p1 st.global.b32 [%rd_own], 1;"
    run_snippet(code, torch.zeros(64), blocks=299)
    with pytest.raises(Fault, match="what another writes"):
        run_snippet(code, torch.zeros(64), blocks=300)


@pytest.mark.parametrize(
    "code",
    ["sin.approx.f32 %r1, %r_thread;", "add.sat.s32 %r1, 1, 2;", "cvt.rz.f16.f32 %rs1, 0;", "mov.u32 %r1, %smid;"],
)
def test_an_unknown_instruction_is_refused(code):
    with pytest.raises(UnknownInstruction, match=code.split()[0]):
        run_snippet(code, torch.zeros(64))


@triton.jit
def _fill(x, step):
    tl.store(x + tl.program_id(0) * step + tl.arange(0, 4), 1.0)


@pytest.mark.parametrize(("step", "message"), [(5, "outside its tensors"), (3, "what another writes")])
def test_a_fault_names_the_kernel_and_its_line(step, message):
    line = _fill.fn.__code__.co_firstlineno + 2
    with emulate(), pytest.raises(Fault, match=rf"_fill: .*{message}, at test_faults.py:{line}: st.global"):
        _fill[(2,)](torch.zeros(8), step)


@triton.jit
def _lagging(x, steps, SAME_START: tl.constexpr):
    current = tl.load(x)
    previous = current if SAME_START else current * 2
    for _ in range(steps):
        previous = current
        current += 1
    tl.store(x, previous)


def test_a_dropped_loop_variable_is_refused():
    x = torch.ones(1)
    with emulate():
        _lagging[(1,)](x, 5, False)
        assert x == 5
        with pytest.raises(triton.CompilationError, match="previous is assigned in a loop, but not carried"):
            _lagging[(1,)](x, 5, True)
