"""Each operation and block beside its peers, with the allocator as users have it."""

import functools

import pytest
import torch

from benchmarks.peers import PEERS
from benchmarks.report import OURS
from steelblocks.bench import machine
from steelblocks.bench.cases import cases
from steelblocks.bench.measure import SavedMemory
from steelblocks.bench.workload import Workload

DEVICE = machine.default_device()
# torch's channels-last BatchNorm loses digits on large maps, and torchvision holds coordinates in half precision.
PEER_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.1}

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
    if contender == OURS:
        error = workload.check(answer)
    else:  # a peer's result shows that it does the same work; its gradients are autograd's own
        error = workload.check(answer[:1], (PEER_TOLERANCES[workload.dtype], 0.0))
    record(case, contender, step, error, saved.bytes)
