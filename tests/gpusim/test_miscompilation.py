"""Faults planted in machine code."""

import re

import pytest
import torch

from tests.gpusim import emulate
from tests.gpusim.miscompilation import find_faults
from tests.gpusim.test_known_answers import _product

SOUND = """
    UMOV UR4, 0x40
    MOV R2, 0x40000040
    STL [R1+0x8], R2
    @P0 BRA `(.L_x_1)
    UMOV UR9, 0x1
.L_x_1:
    LDL R3, [R1+0x8]
    R2UR UR5, R3
    UIADD3.64 UR6, UR4, 0x20, URZ
    HGMMA.64x16x16.F32 R24, gdesc[UR4], R24
    UMOV UR9, 0x2
    @P1 BRA `(.L_x_1)
    EXIT
"""
PLANTED = {
    "never-written": ("UMOV UR4, 0x40", "NOP", "reads unwritten UR4"),
    "written-on-one-path": ("UR4, 0x20", "UR9, 0x20", "reads unwritten UR9"),
    "wrong-layout": ("0x40000040", "0x40000041", "no known layout"),
    "below-shared-memory": ("UR4, 0x40", "UR4, 0x3f", "outside shared memory"),
    "past-shared-memory": ("0x20, URZ", "0x40, URZ", "outside shared memory"),
    "wrong-spill-slot": ("R3, [R1+0x8]", "R3, [R1+0xc]", "cannot be proved"),
    "spoiled-in-the-loop": ("UMOV UR9, 0x2", "STL [R1+0x8], RZ", "cannot be proved"),
}


def faults_in(code):
    lines = [line if line.endswith(":") else f"/*{16 * k:04x}*/ {line} ;" for k, line in enumerate(code.splitlines())]
    return find_faults("\n".join(lines), shared_size=1024)


@pytest.mark.parametrize("name", PLANTED)
def test_planted_in_a_listing(name):
    sound, faulty, message = PLANTED[name]
    assert not faults_in(SOUND)
    assert any(message in fault for fault in faults_in(SOUND.replace(sound, faulty)))


def test_planted_in_the_assemblers_own_code():
    a = torch.empty(64, 160, dtype=torch.float16)
    with emulate("sm_90", sample=0) as launches:
        _product[(1,)](a, a.T, torch.empty(64, 64), a.stride(), a.T.stride(), 160)
    binary = launches[0].binary
    assert not binary.miscompiled
    code = binary.machine_code
    assert "no known layout" in find_faults(code.replace("0x80000020", "0x80000021"), binary.shared)[0]
    assert "reads unwritten UR60" in find_faults(re.sub(r"gdesc\[UR\d+", "gdesc[UR60", code), binary.shared)[0]
