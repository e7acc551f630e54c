"""Prints the host's time for a training step on the Triton back end, beside that of torch's own layers.

It needs no GPU. The maps are tiny CPU tensors, and the emulated driver's launch does nothing, so that only the Python
round the kernels is timed. torch's side runs its CPU kernels on the same maps.

    python -m benchmarks.host_time
"""

import functools
import time
from unittest import mock

import torch
from torch import nn

from steelblocks import ConvBnAct, RepConv
from tests.gpusim import driver, emulate
from tests.plain.repconv import PlainRepConv

CHANNELS, CALLS, ROUNDS = 16, 100, 40


def step(block, x, grad):
    torch.autograd.grad(block(x), [x, *block.weights], grad)


def microseconds(blocks):
    x = torch.randn(2, CHANNELS, 2, 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    best = dict.fromkeys(blocks, float("inf"))
    for block in blocks:
        block.weights = list(block.to(memory_format=torch.channels_last).parameters())
    for _ in range(ROUNDS):
        for block in blocks:
            run, start = functools.partial(step, block, x, x.detach()), time.perf_counter()
            for _ in range(CALLS):
                run()
            best[block] = min(best[block], (time.perf_counter() - start) / CALLS * 1e6)
    return best.values()


def main():
    torch.set_num_threads(1)
    unit = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False), nn.BatchNorm2d(CHANNELS), nn.SiLU())
    block = RepConv(CHANNELS, CHANNELS)
    pairs = (ConvBnAct(CHANNELS, CHANNELS), unit), (block, PlainRepConv(block))
    with emulate(sample=0), mock.patch.object(driver._Launcher, "__call__", lambda *arguments: None):  # noqa: PT008
        for pair in pairs:
            ours, theirs = microseconds(pair)
            print(f"{type(pair[0]).__name__}: {ours:.0f} µs, torch {theirs:.0f} µs, {ours / theirs:.2f}×")


if __name__ == "__main__":
    main()
