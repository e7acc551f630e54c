"""Prints each launch of one call of a block, with its cost and its faults.

python -m tests.gpusim "LWGA(64, 'conv')" 32x64x80x80 --train
"""

import argparse

import torch

import steelblocks
from tests.gpusim import H100_PROCESSORS, emulate
from tests.gpusim.costs import Floors, call_counted, floors
from tests.gpusim.driver import TARGETS


def _shape(text):
    return [int(size) for size in text.split("x")]


def report(launches):
    print(f"{'kernel':32}{'blocks':>8}{'registers':>11}{'spilled':>9}", *(f"{name:>7} µs" for name in Floors._fields))
    ours = []
    for launch in launches:
        if isinstance(launch, str):
            print(f"torch: {launch}")
            continue
        binary = launch.binary
        ours.append(floors(launch.counts))
        sizes = f"{binary.name:32}{launch.counts.blocks:8}{binary.registers:11}{binary.spilled:9}"
        print(sizes, *(f"{time:10.1f}" for time in ours[-1]), *binary.miscompiled[:1])
    print(
        f"{len(launches)} launches, {len(ours)} of them ours. An H100 needs at least {sum(map(max, ours)):.0f} µs for "
        f"ours, and {sum(floor.memory for floor in ours):.0f} µs for their memory traffic alone."
    )


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.gpusim", description=__doc__)
    parser.add_argument("block", help="an expression in steelblocks' names that gives a module or a function")
    parser.add_argument("shapes", nargs="+", type=_shape, help="one for each argument, such as 32x64x80x80")
    parser.add_argument("--train", action="store_true", help="forward and backward")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--autocast", action="store_true", help="keep the weights in fp32, and count their casts")
    parser.add_argument("--target", default="sm_90", choices=TARGETS)
    parser.add_argument("--sample", type=int, default=8, help="blocks to emulate in each launch")
    options = parser.parse_args(arguments)
    if options.sample < 1:
        parser.error("--sample must be at least 1")
    torch.manual_seed(0)
    block = eval(options.block, dict(vars(steelblocks)))
    with emulate(options.target, H100_PROCESSORS, options.sample) as launches:
        call_counted(launches, block, options.shapes, options.train, getattr(torch, options.dtype), options.autocast)
    report(launches)


if __name__ == "__main__":
    main()
