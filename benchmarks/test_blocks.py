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


@functools.lru_cache(maxsize=1)
def steps_of(case):
    """Each contender's checked step, its error and its saved bytes, for all its turns."""
    return {}


def peers_of(case):
    has_cuda_kernels = DEVICE.type == "cuda" and case.label.startswith("deform_dw")
    return "reference", *["cuda"] * has_cuda_kernels, *case.targets


def checked_step(case, contender):
    workload = workload_of(case, DEVICE)
    step = workload.ours() if contender == OURS else PEERS[contender](workload)
    saved = SavedMemory()
    with saved:
        answer = step()
    if case.mode == "deployed":  # what is timed is the replay
        check(workload, contender, answer)
        answer = warm(step)
    return step, check(workload, contender, answer), saved.bytes


@contests(CASES, peers_of, turns=1 if DEVICE.type == "cuda" else 3)
def test_block(case, contender, record):
    if contender not in (steps := steps_of(case)):
        steps[contender] = checked_step(case, contender)
    record(case, contender, *steps[contender])


@contests(CASES, lambda case: [])
def test_profile(case, contender, profile):
    workload = workload_of(case, DEVICE)
    step = workload.ours()
    workload.check(warm(step))
    profile(case, step)
