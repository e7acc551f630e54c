"""The emulator as Triton sees it, and what it counts."""

import os

import pytest
import torch
import triton
import triton.language as tl

from steelblocks import ECA, backends
from tests.gpusim import Fault, dry_run, emulate
from tests.gpusim.__main__ import main
from tests.gpusim.costs import call_counted, floors
from tests.gpusim.machine import Counts
from tests.gpusim.snippets import run_snippet
from tests.gpusim.test_known_answers import _product


@triton.jit
def _scale(x, result, factors):
    index = tl.arange(0, 4)
    tl.store(result + index, tl.load(x + index) * factors[0] + factors[1])


def test_a_loaded_kernel_can_be_called_directly():
    x, result = torch.arange(4.0), torch.empty(4)
    with emulate() as launches:
        compiled = _scale[(1,)](x, result, (2.0, 3))
        compiled[(1, 1, 1)](x, result, (0.5, -7))
    assert result.tolist() == [-7, -6.5, -6, -5.5]
    assert [launch.binary.cubin for launch in launches] == [compiled.kernel] * 2


def test_the_machine_code_is_that_which_was_loaded(monkeypatch):
    arguments = torch.zeros(4), torch.empty(4), (2.0, 3)
    with emulate() as launches:
        monkeypatch.setattr(_scale.warmup(*arguments, grid=(1,)), "kernel", b"assembled again")
        _scale[(1,)](*arguments)
    assert launches[0].binary.cubin == b"assembled again"


def test_each_target_has_its_own_shared_memory():
    a = torch.empty(64, 160)
    arguments = a, a.T, torch.empty(64, 64), a.stride(), a.T.stride(), 160
    with emulate("sm_80", sample=0) as launches:
        _product[(1,)](*arguments, num_stages=8)
    assert launches[0].binary.shared == 7 * 2 * 64 * 32 * 4
    with emulate("sm_89", sample=0), pytest.raises(triton.OutOfResources, match="101376"):
        _product[(1,)](*arguments, num_stages=8)


@pytest.mark.parametrize(
    ("target", "grid", "message"), [(None, (1, 2**16), "no GPU launches"), ("gfx942", (1,), "cannot be emulated")]
)
def test_impossible_launches(target, grid, message):
    with emulate(target), pytest.raises(Fault, match=message):
        _scale[grid](torch.zeros(4), torch.empty(4), (2.0, 3))


def test_the_process_is_left_as_it_was():
    def state():
        return dict(os.environ), triton.runtime.driver._active, backends.missing_reason("triton"), backends.choice.name

    before = state()
    with emulate():
        assert backends.missing_reason("triton") is None
    assert state() == before


def test_a_dry_run_tells_specialisations_apart():
    x = torch.zeros(8)
    with dry_run() as launches:
        for view, addend in ((x, 3), (x, 5), (x, 1), (x[1:], 3)):
            _scale[(1,)](view, x, (2.0, addend))
    assert [launches.index(launch) for launch in launches] == [0, 0, 2, 3]
    assert not x.any()


def test_counts_are_scaled_from_a_sample():
    """A warp's words lie in one line or two. Of the frame's six instructions, two are free moves."""
    counts = run_snippet("ld.global.b32 %r1, [%rd_own];", torch.zeros(64), blocks=264, sample=4)
    assert counts._replace(lines=None) == Counts(264, instructions=264 * 2 * 5, lines=None, bytes_used=256)
    assert counts.lines in (264 * 2, 264 * 4)
    assert floors(Counts(264, 4 * 132 * 1755, 132 * 1755 * 2, 9e6)) == pytest.approx((1, 2, 3))


def test_torchs_launches_are_counted_and_its_views_are_not():
    launches = []
    call_counted(launches, lambda x: (x.exp() * x.new_empty(1)).transpose(2, 3), [(1, 4, 2, 2)], train=True)
    assert launches == ["exp", "mul", "mul", "mul"]


def test_the_report_lists_every_launch(capsys):
    with dry_run() as launches:
        call_counted(launches, ECA(8), [(2, 8, 4, 4)], train=False)
    main(["ECA(8)", "2x8x4x4"])
    _, *rows, summary = capsys.readouterr().out.splitlines()
    names = ["torch:" if isinstance(launch, str) else launch.kernel.__name__ for launch in launches]
    assert [row.split()[0] for row in rows] == names
    assert summary.startswith(f"{len(launches)} launches")
