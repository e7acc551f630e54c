"""Prints the CPU seconds of one short run by the `train` command, and of the same by `steelblocks.train`.

python -m benchmarks.train_from_python DATA
"""

import os
import subprocess
import sys
import tempfile

ROUNDS = 2
CALL = "import sys, steelblocks; steelblocks.train(None, *sys.argv[1:], weights='neu-det', epochs=5, device='cpu')"
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_MAX_": "0"}


def cpu_seconds(arguments, environment):
    """The run's folder is the last argument."""
    with tempfile.TemporaryDirectory() as out:
        before = os.times()
        subprocess.run([sys.executable, *arguments, out], env=os.environ | environment, check=True, capture_output=True)
        after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main(data):
    command = ["-m", "steelblocks", "train", data, "--weights", "neu-det", "--epochs", "5", "--device", "cpu", "--out"]
    ways = {
        "the command": (command, {}),
        "steelblocks.train": (["-c", CALL, data], {}),
        "the same, with the command's allocator": (["-c", CALL, data], KEEP_MEMORY),
    }
    rounds = [[cpu_seconds(*way) for way in ways.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(ways, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {min(seconds):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
