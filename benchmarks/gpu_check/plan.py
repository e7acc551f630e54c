"""What is checked, and what is timed beside what."""

import ast
import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check.worker import Suite
from benchmarks.report import OURS

BLOCKS, DETECTORS, WAYS_IN = (f"benchmarks/test_{name}.py" for name in ("blocks", "detectors", "ways_in"))
FRESH_PROCESSES = 5

# A result from the reference says nothing about a kernel. Set in the environment, this reaches a test's children too.
FALLBACKS = ("steelblocks is running without its triton kernels", "steelblocks runs")
ENVIRONMENT = {
    "PYTHONWARNINGS": ",".join(f"error:{start}" for start in FALLBACKS),
    "OMP_NUM_THREADS": "2",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}

TIMING = Suite("timing", [], ["--benchmark-quiet"], environment=ENVIRONMENT)


def kernel_names(folder=Path("kernels")):
    """Each Triton kernel that is launched, by the name that the profiler and the sanitizer know it by."""
    return [
        node.name
        for path in sorted(folder.rglob("*.py"))
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef) and any(ast.unparse(mark) == "kernel" for mark in node.decorator_list)
    ]


def _is_profile(item):
    return "::test_profile" in item.id


def _compiles(item):
    """True for the benchmarks that are run ahead of their timing, which then finds their kernels compiled."""
    is_repeat = _is_profile(item) or item.id.endswith(("turn2]", "turn3]"))
    return item.contender in (OURS, "compiled") and not is_repeat


def _rank(item):
    """The detectors take the longest to compile. The ways in launch no kernel that the others do not."""
    return {DETECTORS: 0, BLOCKS: 1 + (item.contender == "compiled"), WAYS_IN: 3}[item.path]


def _trains_lwga(item):
    return _compiles(item) and item.case.startswith("lwga") and item.case.endswith("-training")


def _sanitized(tool, paths, lanes, built, *options):
    """Without torch's caching allocator, the sanitizer knows where each tensor ends. `_ZN2sb` is our C++ namespace."""
    filters = ["kns=_ZN2sb", *(f"kne={name}" for name in kernel_names())]
    launcher = ["compute-sanitizer", "--tool", tool, "--print-limit", "20", *options]
    return Suite(
        tool,
        paths,
        ["-m", "gpu and not large", "-k", "not graph and not compile"],
        lanes=lanes,
        after=built,
        environment=ENVIRONMENT | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        launcher=[*launcher, *(word for kept in filters for word in ("--kernel-name", kept))],
    )


def suites(built):
    """The checks, on 16 lanes. `built` is set when the native modules are; the Triton kernels need neither."""
    tests = Suite("kernels", ["tests/kernels"], ["-m", "gpu"], lanes=4, environment=ENVIRONMENT)
    benchmarks = Suite("benchmarks", [BLOCKS, DETECTORS, WAYS_IN], ["--benchmark-disable"], _compiles, _rank, 6)
    benchmarks = replace(benchmarks, environment=ENVIRONMENT)
    # A register that nothing wrote holds something else in each process, so one clean run proves little.
    lwga = [
        replace(benchmarks, name=f"lwga {number}", paths=[BLOCKS], wants=_trains_lwga, lanes=int(number == 1))
        for number in range(1, FRESH_PROCESSES + 1)
    ]
    others = ["-m", "gpu", "--ignore", "tests/kernels"]
    chosen = [
        benchmarks,
        tests,
        *lwga,
        replace(tests, name="tests", paths=["tests"], options=others, lanes=3, after=built),
    ]
    if shutil.which("compute-sanitizer"):
        chosen.append(_sanitized("memcheck", ["tests/kernels", "tests/cuda"], 2, built, "--report-api-errors", "no"))
        chosen.append(_sanitized("racecheck", ["tests/cuda"], 0, built))
    return chosen


def timing_rounds(items, verdicts):
    """Three rounds of groups: every kernel and detector; torch.compile's blocks; and the ways in.

    A group is one process's work: a block in all its modes, or the detectors, whose peer takes cuDNN long to tune.
    Its profiles come last, since the profiler slows every later launch.

    Args:
        verdicts: Those of the benchmarks' checks. A case that failed is left out, and one that was not reached has
            still to compile, so it waits for the second round.
    """
    ours = {item.case: verdicts[item.id] for item in items if _compiles(item) and item.contender == OURS}
    usable = ("passed", "crowded", "not reached")
    items = [item for item in items if ours[item.case] in usable and verdicts.get(item.id, "passed") in usable]
    first, late, compiled = {}, {}, []
    with_compiled = {item.case for item in items if item.contender == "compiled"}
    for item in sorted(items, key=lambda item: (item.path != DETECTORS, _is_profile(item))):
        if item.case in with_compiled and _compiles(item):  # ours again, to be timed beside it
            compiled.append(item)
        if item.contender != "compiled" and item.path != WAYS_IN:
            groups = late if ours[item.case] == "not reached" else first
            groups.setdefault(item.label if item.path == BLOCKS else item.path, []).append(item)
    ways_in = [item for item in items if item.path == WAYS_IN]
    return [[*filter(None, groups)] for groups in (first.values(), [*late.values(), compiled], [ways_in])]
