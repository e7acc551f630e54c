"""Each operation and block beside its peers, with the allocator as users have it."""

import functools

from benchmarks.peers import PEERS, check, contests
from benchmarks.report import OURS
from benchmarks.targets import block_cases
from steelblocks.bench import machine
from steelblocks.bench.measure import SavedMemory
from steelblocks.bench.workload import Workload, warm

DEVICE = machine.default_device()
CASES = block_cases(DEVICE)

workload_of = functools.lru_cache(maxsize=1)(Workload)


def peers_of(case):
    has_cuda_kernels = DEVICE.type == "cuda" and case.label.startswith("deform_dw")
    return "reference", *["cuda"] * has_cuda_kernels, *case.targets


@contests(CASES, peers_of)
def test_block(case, contender, record):
    workload = workload_of(case, DEVICE)
    step = workload.ours() if contender == OURS else PEERS[contender](workload)
    saved = SavedMemory()
    with saved:
        answer = step()
    if case.mode == "deployed":  # what is timed is the replay
        check(workload, contender, answer)
        answer = warm(step)
    record(case, contender, step, check(workload, contender, answer), saved.bytes)


@contests(CASES, lambda case: [])
def test_profile(case, contender, profile):
    workload = workload_of(case, DEVICE)
    step = workload.ours()
    workload.check(warm(step))
    profile(case, step)
