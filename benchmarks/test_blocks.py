"""Each operation and block beside its peers, with the allocator as users have it."""

import functools

import pytest

from benchmarks.peers import PEERS, check
from benchmarks.report import OURS
from steelblocks.bench import machine
from steelblocks.bench.cases import cases
from steelblocks.bench.measure import SavedMemory
from steelblocks.bench.workload import Workload

DEVICE = machine.default_device()

workload_of = functools.lru_cache(maxsize=1)(Workload)


@pytest.mark.parametrize(
    ("case", "contender"),
    [pytest.param(case, name, id=f"{case.name}-{name}") for case in cases(DEVICE) for name in (OURS, *case.targets)],
)
def test_block(case, contender, record):
    workload = workload_of(case, DEVICE)
    step = workload.ours() if contender == OURS else PEERS[contender](workload)
    saved = SavedMemory()
    with saved:
        answer = step()
    record(case, contender, step, check(workload, contender, answer), saved.bytes)
